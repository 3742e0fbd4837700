// SPDX-License-Identifier: GPL-2.0
/*
 * Turns the cache on, and wraps the operations on names and attributes. Each
 * wrapper either spares a request, or orders one against the host's changes.
 */
#include <linux/backing-dev.h>
#include <linux/namei.h>
#include <linux/xattr.h>

#include "internal.h"

/* The most pages in one read or write. */
#define MAX_PAGES	256

struct fuse_conn *hostcache_conn;

/* FUSE's tables are private to it, so they are taken from sample inodes. */
static const struct inode_operations *fuse_dir, *fuse_common, *fuse_symlink;
static struct inode_operations root_ops, dir_ops, common_ops, symlink_ops;
static struct dentry_operations dentry_ops;

static int revalidate(struct dentry *entry, unsigned int flags)
{
	struct inode *inode = d_inode_rcu(entry);
	/*
	 * FUSE asks again about a name that is to be created. For a name that
	 * is missing, the server's answer to the creation serves as well.
	 */
	unsigned int ask_again = LOOKUP_REVAL |
				 (inode ? LOOKUP_EXCL | LOOKUP_RENAME_TARGET : 0);

	if (READ_ONCE(entry->d_fsdata) && !(flags & ask_again))
		return !inode || !fuse_is_bad(inode);
	if (flags & LOOKUP_RCU)
		return fuse_dentry_operations.d_revalidate(entry, flags);
	return hostcache_ordered(fuse_dentry_operations.d_revalidate(entry, flags));
}

static struct dentry *lookup(struct inode *dir, struct dentry *entry,
			     unsigned int flags)
{
	return hostcache_ordered(fuse_dir->lookup(dir, entry, flags));
}

/*
 * For an exclusive creation, the server's answer tells whether the name exists,
 * so it is not looked up first. The directory is locked, which keeps anyone else
 * from adding a dentry of that name while ours is unhashed.
 */
static int atomic_open(struct inode *dir, struct dentry *entry,
		       struct file *file, unsigned int flags, umode_t mode)
{
	bool skips_lookup = d_in_lookup(entry) && (flags & O_CREAT) &&
			    (flags & O_EXCL);
	unsigned int epoch = hostcache_begin_request();
	int err;

	if (skips_lookup)
		d_lookup_done(entry);
	err = fuse_dir->atomic_open(dir, entry, file, flags, mode);
	if (skips_lookup && d_really_is_positive(entry))
		d_rehash(entry);
	hostcache_end_request(epoch);
	return err;
}

static int create(struct mnt_idmap *idmap, struct inode *dir,
		  struct dentry *entry, umode_t mode, bool exclusive)
{
	return hostcache_ordered(fuse_dir->create(idmap, dir, entry, mode, exclusive));
}

static int mknod(struct mnt_idmap *idmap, struct inode *dir,
		 struct dentry *entry, umode_t mode, dev_t device)
{
	return hostcache_ordered(fuse_dir->mknod(idmap, dir, entry, mode, device));
}

static int mkdir(struct mnt_idmap *idmap, struct inode *dir,
		 struct dentry *entry, umode_t mode)
{
	return hostcache_ordered(fuse_dir->mkdir(idmap, dir, entry, mode));
}

static int symlink(struct mnt_idmap *idmap, struct inode *dir,
		   struct dentry *entry, const char *target)
{
	return hostcache_ordered(fuse_dir->symlink(idmap, dir, entry, target));
}

static int link(struct dentry *old, struct inode *dir, struct dentry *entry)
{
	return hostcache_ordered(fuse_dir->link(old, dir, entry));
}

static void expire(struct dentry *entry)
{
	fuse_invalidate_entry_cache(entry);
	if (d_really_is_positive(entry))
		hostcache_expire_attr(d_inode(entry));
}

/*
 * The VFS moves the dentry after this returns, where a report of a change to
 * the new name can miss it. The new directory may not be watched at all. So
 * the new name is looked up once more.
 */
static int rename(struct mnt_idmap *idmap, struct inode *old_dir,
		  struct dentry *old, struct inode *new_dir, struct dentry *new,
		  unsigned int flags)
{
	int err = fuse_dir->rename(idmap, old_dir, old, new_dir, new, flags);

	expire(old);
	expire(new);
	return err;
}

static int setattr(struct mnt_idmap *idmap, struct dentry *entry,
		   struct iattr *attr)
{
	return hostcache_ordered(fuse_common->setattr(idmap, entry, attr));
}

static int permission(struct mnt_idmap *idmap, struct inode *inode, int mask)
{
	u32 invalid = READ_ONCE(get_fuse_inode(inode)->inval_mask);

	/* FUSE forgets a directory's mode with each name that we add or remove. */
	if (hostcache_is_cached(inode) && !fuse_is_bad(inode) &&
	    (S_ISDIR(inode->i_mode) || !(invalid & STATX_MODE)))
		return generic_permission(idmap, inode, mask);
	return fuse_common->permission(idmap, inode, mask);
}

static int getattr(struct mnt_idmap *idmap, const struct path *path,
		   struct kstat *stat, u32 mask, unsigned int flags)
{
	struct inode *inode = d_inode(path->dentry);
	int err;

	/* A read is not worth a request for the time of that read. */
	hostcache_keep_attr(inode, STATX_ATIME);
	err = fuse_common->getattr(idmap, path, stat, mask, flags);
	/* The host has deleted a file that it did not know to be in use. */
	if (err == -ESTALE && (!inode->i_nlink || hostcache_is_open_locally(inode)))
		err = fuse_common->getattr(idmap, path, stat, mask,
					   AT_STATX_DONT_SYNC);
	return err;
}

static bool has_no_xattrs(struct inode *inode)
{
	return hostcache_is_cached(inode) &&
	       test_bit(HOSTCACHE_I_NO_XATTRS, &get_fuse_inode(inode)->state);
}

static ssize_t list_xattrs(struct dentry *entry, char *list, size_t size)
{
	return has_no_xattrs(d_inode(entry)) ? 0 : fuse_listxattr(entry, list, size);
}

static int get_xattr(const struct xattr_handler *handler, struct dentry *entry,
		     struct inode *inode, const char *name, void *value,
		     size_t size)
{
	if (has_no_xattrs(inode))
		return -ENODATA;
	return fuse_xattr_handlers[0]->get(handler, entry, inode, name, value, size);
}

static int set_xattr(const struct xattr_handler *handler,
		     struct mnt_idmap *idmap, struct dentry *entry,
		     struct inode *inode, const char *name, const void *value,
		     size_t size, int flags)
{
	int err = fuse_xattr_handlers[0]->set(handler, idmap, entry, inode, name,
					      value, size, flags);

	hostcache_expire_attr(inode);
	return err;
}

static const struct xattr_handler xattr_handler = {
	.prefix	= "",
	.get	= get_xattr,
	.set	= set_xattr,
};

static const struct xattr_handler * const xattr_handlers[] = {
	&xattr_handler,
	NULL
};

/* FUSE calls this with the inode locked, the first time before anyone uses it. */
void hostcache_attr_received(struct inode *inode, const struct fuse_attr *attr)
{
	if (get_fuse_conn(inode) != hostcache_conn ||
	    get_node_id(inode) == FUSE_ROOT_ID)
		return;
	assign_bit(HOSTCACHE_I_NO_XATTRS, &get_fuse_inode(inode)->state,
		   attr->flags & FUSE_ATTR_NO_XATTRS);
	if (inode->i_op == fuse_dir) {
		inode->i_op = &dir_ops;
		inode->i_fop = &hostcache_dir_operations;
	} else if (inode->i_op == fuse_symlink) {
		inode->i_op = &symlink_ops;
	} else if (inode->i_op == fuse_common) {
		inode->i_op = &common_ops;
		if (S_ISREG(inode->i_mode))
			inode->i_fop = &hostcache_file_operations;
	}
}

static void wrap_attr_operations(struct inode_operations *ops,
				 const struct inode_operations *original)
{
	*ops = *original;
	ops->setattr = setattr;
	ops->getattr = getattr;
	ops->listxattr = list_xattrs;
	if (original->permission)
		ops->permission = permission;
}

static int wrap_operations(struct super_block *sb)
{
	struct inode *root = d_inode(sb->s_root);
	struct inode *sample = new_inode(sb);

	if (!sample)
		return -ENOMEM;
	fuse_dir = root->i_op;
	fuse_init_common(sample);
	fuse_common = sample->i_op;
	fuse_init_symlink(sample);
	fuse_symlink = sample->i_op;
	fuse_init_file_inode(sample, 0);
	hostcache_wrap_file_operations(sample->i_fop, root->i_fop);
	iput(sample);

	wrap_attr_operations(&common_ops, fuse_common);
	wrap_attr_operations(&symlink_ops, fuse_symlink);
	wrap_attr_operations(&dir_ops, fuse_dir);
	dir_ops.lookup = lookup;
	dir_ops.atomic_open = atomic_open;
	dir_ops.create = create;
	dir_ops.mknod = mknod;
	dir_ops.mkdir = mkdir;
	dir_ops.symlink = symlink;
	dir_ops.link = link;
	dir_ops.rename = rename;
	dentry_ops = fuse_dentry_operations;
	dentry_ops.d_revalidate = revalidate;
	return 0;
}

static int offer_cache(struct inode *root)
{
	u32 version = HOSTCACHE_VERSION;
	FUSE_ARGS(args);

	args.opcode = FUSE_HOSTCACHE_INIT;
	args.nodeid = get_node_id(root);
	args.in_numargs = 1;
	args.in_args[0].size = sizeof(version);
	args.in_args[0].value = &version;
	return fuse_simple_request(get_fuse_mount(root), &args);
}

/* The first lookup of a server's root turns the cache on for that server. */
static struct dentry *lookup_server(struct inode *dir, struct dentry *entry,
				    unsigned int flags)
{
	struct dentry *alias = fuse_dir->lookup(dir, entry, flags);
	struct dentry *found = alias ?: entry;

	if (IS_ERR(alias) || !d_is_dir(found) ||
	    test_and_set_bit(HOSTCACHE_I_SERVER,
			     &get_fuse_inode(d_inode(found))->state))
		return alias;
	if (!offer_cache(d_inode(found)) && hostcache_watch(found))
		panic("hostcache: cannot start a thread");
	return alias;
}

/*
 * Offers the cache to a new mount's host. If that declines, as any host but
 * Bulkhead does, the mount is an ordinary one.
 */
void hostcache_attach(struct super_block *sb)
{
	struct fuse_conn *fc = get_fuse_conn_super(sb);
	struct inode *root = d_inode(sb->s_root);

	if (hostcache_conn || wrap_operations(sb) || offer_cache(root))
		return;

	root_ops = *fuse_dir;
	root_ops.lookup = lookup_server;
	root->i_op = &root_ops;
	sb->s_d_op = &dentry_ops;
	sb->s_xattr = xattr_handlers;
	/* The server has no ACLs, so none is worth a request. */
	sb->s_flags &= ~SB_POSIXACL;
	/* Our own writes change the mtime too, and must not drop the data. */
	fc->auto_inval_data = 0;
	/* A reader that waits for its own request can poll for the reply. */
	fc->async_read = 0;
	fc->cache_symlinks = 1;
	fc->do_readdirplus = 1;
	fc->no_opendir = 1;
	fc->max_pages = min(MAX_PAGES, fc->max_pages_limit);
	fc->max_write = fc->max_pages * PAGE_SIZE;
	sb->s_bdi->ra_pages = fc->max_pages;
	sb->s_bdi->io_pages = fc->max_pages;
	hostcache_conn = fc;
	/* The threads need the file system for as long as the guest runs. */
	atomic_inc(&sb->s_active);
}
