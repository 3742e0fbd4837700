// SPDX-License-Identifier: GPL-2.0
/*
 * For each server, a thread that fetches the host's changes, drops what they
 * outdate from the cache, and raises the fsnotify events that watchers wait for.
 */
#include <linux/delay.h>
#include <linux/fsnotify.h>
#include <linux/iversion.h>
#include <linux/kthread.h>
#include <linux/namei.h>
#include <linux/pagemap.h>
#include <linux/slab.h>

#include "../../notify/fsnotify.h"
#include "internal.h"

/* virtio-fs allocates a copy of the buffer atomically, so it fits in a page. */
#define BATCH_SIZE	4000
#define RETRY_MS	10

/* What a thread knows of its server. */
struct server {
	struct dentry *root;
	u32 last_host_cookie, cookie;
	u8 batch[BATCH_SIZE] __aligned(8);
};

/* Is held while a batch is applied. */
static DEFINE_MUTEX(batch_lock);

/*
 * A reply that left the server before a change may reach the cache after the
 * change's report. So each batch begins a new epoch, and is applied only when
 * the requests of the previous one have ended.
 */
static DEFINE_SPINLOCK(epoch_lock);
static DECLARE_WAIT_QUEUE_HEAD(epoch_ended);
static unsigned int current_epoch;
/* The number of requests under way, by the parity of their epoch. */
static unsigned int requests[2];

unsigned int hostcache_epoch(void)
{
	smp_mb(); /* What the caller has put in the cache is there by now. */
	return READ_ONCE(current_epoch);
}

unsigned int hostcache_begin_request(void)
{
	unsigned int epoch;

	spin_lock(&epoch_lock);
	epoch = current_epoch;
	requests[epoch % 2]++;
	spin_unlock(&epoch_lock);
	return epoch;
}

void hostcache_end_request(unsigned int epoch)
{
	spin_lock(&epoch_lock);
	if (!--requests[epoch % 2] && epoch != current_epoch)
		wake_up(&epoch_ended);
	spin_unlock(&epoch_lock);
}

static void begin_epoch(void)
{
	unsigned int previous;

	spin_lock(&epoch_lock);
	previous = current_epoch++;
	spin_unlock(&epoch_lock);
	wait_event(epoch_ended, !READ_ONCE(requests[previous % 2]));
	smp_mb(); /* Pairs with hostcache_epoch(). */
}

/* The new version makes FUSE discard attributes that are still on their way. */
void hostcache_expire_attr(struct inode *inode)
{
	struct fuse_inode *fi = get_fuse_inode(inode);

	spin_lock(&fi->lock);
	fi->attr_version = atomic64_inc_return(&hostcache_conn->attr_version);
	WRITE_ONCE(fi->i_time, 0);
	spin_unlock(&fi->lock);
}

static void expire_contents(struct inode *inode)
{
	hostcache_expire_attr(inode);
	if (S_ISDIR(inode->i_mode))
		inode_inc_iversion(inode);
	else
		invalidate_inode_pages2(inode->i_mapping);
}

/*
 * The entry is only marked for a new lookup. To drop it would detach the mounts
 * below it, even if the name still leads to the same directory.
 *
 * A directory's unused entries go, so that it can go too. If the host has moved
 * it, the old dentry would fail a rename that looks up the new name.
 */
static void expire_entry(struct inode *dir, struct qstr *name)
{
	struct dentry *parent = d_find_any_alias(dir);
	struct dentry *entry;

	if (!parent)
		return;
	entry = d_hash_and_lookup(parent, name);
	if (!IS_ERR_OR_NULL(entry)) {
		fuse_invalidate_entry_cache(entry);
		if (d_is_dir(entry))
			shrink_dcache_parent(entry);
		dput(entry);
	}
	dput(parent);
}

static void expire_all_entries(struct inode *dir)
{
	struct dentry *parent = d_find_any_alias(dir);
	struct dentry *entry;

	if (!parent)
		return;
	spin_lock(&parent->d_lock);
	/* FUSE keeps an entry's expiry time in d_fsdata. */
	hlist_for_each_entry(entry, &parent->d_children, d_sib)
		WRITE_ONCE(entry->d_fsdata, NULL);
	spin_unlock(&parent->d_lock);
	dput(parent);
}

/* Tells everyone who watches @inode that events were lost. */
static void report_overflow(struct inode *inode)
{
	int index = srcu_read_lock(&fsnotify_mark_srcu);
	struct fsnotify_mark_connector *marks;
	struct fsnotify_mark *mark;

	marks = srcu_dereference(inode->i_fsnotify_marks, &fsnotify_mark_srcu);
	if (marks) {
		spin_lock(&marks->lock);
		hlist_for_each_entry(mark, &marks->list, obj_list)
			if (mark->group->overflow_event)
				fsnotify_queue_overflow(mark->group);
		spin_unlock(&marks->lock);
	}
	srcu_read_unlock(&fsnotify_mark_srcu, index);
}

static void expire_inode(struct inode *inode)
{
	expire_contents(inode);
	if (S_ISDIR(inode->i_mode))
		expire_all_entries(inode);
}

static void for_each_inode(struct super_block *sb, void (*visit)(struct inode *))
{
	struct inode *inode, *held = NULL;

	spin_lock(&sb->s_inode_list_lock);
	list_for_each_entry(inode, &sb->s_inodes, i_sb_list) {
		if ((READ_ONCE(inode->i_state) & I_NEW) || !igrab(inode))
			continue;
		/* Our reference keeps the inode on the list meanwhile. */
		spin_unlock(&sb->s_inode_list_lock);
		iput(held);
		held = inode;
		visit(inode);
		cond_resched();
		spin_lock(&sb->s_inode_list_lock);
	}
	spin_unlock(&sb->s_inode_list_lock);
	iput(held);
}

static void raise_event(struct inode *inode, u32 mask, struct qstr *name,
			u32 cookie)
{
	/* The root, which no container can watch, stands in for the child. */
	struct inode *child = d_inode(inode->i_sb->s_root);

	if (!name->len)
		fsnotify_inode(inode, mask);
	else if (mask & ALL_FSNOTIFY_DIRENT_EVENTS)
		fsnotify_name(mask, child, FSNOTIFY_EVENT_INODE, inode, name,
			      cookie);
	else if (fsnotify_sb_has_watchers(inode->i_sb))
		fsnotify(mask | FS_EVENT_ON_CHILD, child, FSNOTIFY_EVENT_INODE,
			 inode, name, child, 0);
}

/* As for a local file, FS_DELETE_SELF comes when the last dentry goes. */
static void mark_deleted(struct inode *inode)
{
	struct dentry *entry = d_find_any_alias(inode);
	struct fuse_inode *fi = get_fuse_inode(inode);

	spin_lock(&fi->lock);
	clear_nlink(inode);
	spin_unlock(&fi->lock);
	if (entry) {
		d_invalidate(entry);
		dput(entry);
	} else {
		fsnotify_inoderemove(inode);
	}
}

/*
 * A lookup of a directory's new name moves its dentry there, with the mounts and
 * the working directories that are in it.
 */
static void follow_move(struct server *server, struct inode *dir,
			const char *path, size_t length)
{
	struct dentry *entry, *parent;

	if (hlist_empty(&dir->i_dentry))
		return;
	entry = dget(server->root);
	while (length && d_is_dir(entry)) {
		size_t name_length = strnchrnul(path, length, '/') - path;
		size_t step = min(name_length + 1, length);

		parent = entry;
		entry = lookup_one_len_unlocked(path, parent, name_length);
		dput(parent);
		/* It has moved on, and another report follows. */
		if (IS_ERR(entry))
			return;
		path += step;
		length -= step;
	}
	dput(entry);
}

/* One move's two events come in turn, and get a cookie of the guest's. */
static u32 guest_cookie(struct server *server, u32 host_cookie)
{
	if (host_cookie && host_cookie != server->last_host_cookie) {
		server->last_host_cookie = host_cookie;
		server->cookie = fsnotify_get_cookie();
	}
	return host_cookie ? server->cookie : 0;
}

static void apply_to_inode(struct server *server, struct inode *inode,
			   struct hostcache_change *change)
{
	char text[NAME_MAX + 1];
	struct qstr name = QSTR_INIT(text, min(change->payload_size, NAME_MAX));

	memcpy(text, change + 1, name.len);
	text[name.len] = '\0';
	switch (change->kind) {
	case HOSTCACHE_ENTRY:
		expire_entry(inode, &name);
		break;
	case HOSTCACHE_ATTRIBUTES:
		hostcache_expire_attr(inode);
		break;
	case HOSTCACHE_CONTENTS:
		expire_contents(inode);
		break;
	case HOSTCACHE_EVENT:
		raise_event(inode, change->mask, &name,
			    guest_cookie(server, change->cookie));
		break;
	case HOSTCACHE_DELETED:
		mark_deleted(inode);
		break;
	case HOSTCACHE_MOVED:
		follow_move(server, inode, (char *)(change + 1),
			    change->payload_size);
		break;
	}
}

static void apply(struct server *server, struct hostcache_change *change)
{
	struct super_block *sb = server->root->d_sb;
	struct inode *inode;

	switch (change->kind) {
	case HOSTCACHE_OWNERS:
		hostcache_set_owners(change->mask,
				     (struct hostcache_owners *)(change + 1));
		break;
	case HOSTCACHE_ALL:
		shrink_dcache_sb(sb);
		for_each_inode(sb, expire_inode);
		if (change->mask & FS_Q_OVERFLOW)
			for_each_inode(sb, report_overflow);
		break;
	default:
		down_read(&hostcache_conn->killsb);
		inode = fuse_ilookup(hostcache_conn, change->nodeid, NULL);
		up_read(&hostcache_conn->killsb);
		if (inode)
			apply_to_inode(server, inode, change);
		iput(inode);
	}
}

static void apply_batch(struct server *server, size_t size)
{
	struct hostcache_change *change;
	size_t offset = 0;

	guard(mutex)(&batch_lock);
	begin_epoch();
	while (offset < size) {
		change = (struct hostcache_change *)(server->batch + offset);
		offset += sizeof(*change) + ALIGN(change->payload_size, 8);
		apply(server, change);
	}
}

static int watch(void *data)
{
	struct server *server = data;
	struct inode *root = d_inode(server->root);

	for (;;) {
		ssize_t size;
		FUSE_ARGS(args);

		args.opcode = FUSE_HOSTCACHE_CHANGES;
		args.nodeid = get_node_id(root);
		args.out_argvar = true;
		args.out_numargs = 1;
		args.out_args[0].size = sizeof(server->batch);
		args.out_args[0].value = server->batch;
		size = fuse_simple_request(get_fuse_mount(root), &args);
		if (size == -ESHUTDOWN)
			break;
		if (size == -ENOMEM) {
			/* The request was not sent, so no change is lost. */
			msleep(RETRY_MS);
			continue;
		}
		if (size < 0)
			panic("hostcache: cannot fetch the host's changes: %zd",
			      size);
		apply_batch(server, size);
		cond_resched();
	}
	/* This frees all that was cached of the server's files. */
	d_invalidate(server->root);
	dput(server->root);
	kfree(server);
	return 0;
}

/* Starts the thread for the server that has this root. */
int hostcache_watch(struct dentry *root)
{
	struct server *server = kzalloc(sizeof(*server), GFP_KERNEL);
	struct task_struct *thread;

	if (!server)
		return -ENOMEM;
	thread = kthread_create(watch, server, "hostcache");
	if (IS_ERR(thread)) {
		kfree(server);
		return PTR_ERR(thread);
	}
	server->root = dget(root);
	/* Input for the container waits for this thread. */
	set_user_nice(thread, MIN_NICE);
	wake_up_process(thread);
	return 0;
}
