// SPDX-License-Identifier: GPL-2.0
/*
 * Opens for reading that need no request, because all of the file is cached.
 *
 * Such a file has the handle zero, and the server knows nothing of it. If it is
 * still open a moment later it is opened on the host after all, so that it
 * stays readable when the host deletes it and the guest needs the memory.
 */
#include <linux/workqueue.h>

#include "internal.h"

#define HOST_OPEN_DELAY	(HZ / 10)

/*
 * The files that are yet to be opened on the host. They are linked by their
 * write_entry, which FUSE uses only for files that are open for writing.
 */
static LIST_HEAD(local_files);
static DEFINE_MUTEX(local_files_lock);

static int open_on_host_locked(struct fuse_file *ff)
{
	struct fuse_file *opened;

	if (ff->fh)
		return 0;
	list_del_init(&ff->write_entry);
	opened = fuse_file_open(ff->fm, ff->nodeid, O_RDONLY, false);
	if (IS_ERR(opened))
		return PTR_ERR(opened);
	/* FUSE releases on the host only those files that have arguments. */
	swap(ff->args, opened->args);
	WRITE_ONCE(ff->fh, opened->fh);
	fuse_file_free(opened);
	return 0;
}

/* A file that fails has been deleted, and lives on in the cache alone. */
static void open_all_on_host(struct work_struct *work)
{
	mutex_lock(&local_files_lock);
	while (!list_empty(&local_files))
		open_on_host_locked(list_first_entry(&local_files,
						     struct fuse_file, write_entry));
	mutex_unlock(&local_files_lock);
}

static DECLARE_DELAYED_WORK(host_open_work, open_all_on_host);

bool hostcache_may_open_locally(struct inode *inode, struct file *file)
{
	return !(file->f_mode & FMODE_WRITE) &&
	       !(file->f_flags & (O_TRUNC | O_DIRECT)) &&
	       test_bit(HOSTCACHE_I_WATCHED, &get_fuse_inode(inode)->state) &&
	       hostcache_is_cached(inode) && !fuse_is_bad(inode) &&
	       inode->i_mapping->nrpages >= DIV_ROUND_UP(i_size_read(inode), PAGE_SIZE);
}

int hostcache_open_locally(struct inode *inode, struct file *file)
{
	struct fuse_file *ff;
	int err = generic_file_open(inode, file);

	if (err)
		return err;
	ff = fuse_file_alloc(get_fuse_mount(inode), false);
	if (!ff)
		return -ENOMEM;
	ff->nodeid = get_node_id(inode);
	ff->open_flags = FOPEN_KEEP_CACHE;
	file->private_data = ff;

	mutex_lock(&local_files_lock);
	list_add_tail(&ff->write_entry, &local_files);
	mutex_unlock(&local_files_lock);
	if (!delayed_work_pending(&host_open_work))
		schedule_delayed_work(&host_open_work, HOST_OPEN_DELAY);
	return 0;
}

bool hostcache_is_open_locally(struct inode *inode)
{
	struct fuse_file *ff;
	bool found = false;

	mutex_lock(&local_files_lock);
	list_for_each_entry(ff, &local_files, write_entry)
		found |= ff->nodeid == get_node_id(inode);
	mutex_unlock(&local_files_lock);
	return found;
}

/* Gives the file a handle now, for a request that needs one. */
int hostcache_open_on_host(struct fuse_file *ff)
{
	int err;

	mutex_lock(&local_files_lock);
	err = open_on_host_locked(ff);
	mutex_unlock(&local_files_lock);
	return err;
}

/* Must precede the release of a file that is open for reading only. */
void hostcache_cancel_open_on_host(struct fuse_file *ff)
{
	mutex_lock(&local_files_lock);
	list_del_init(&ff->write_entry);
	mutex_unlock(&local_files_lock);
}
