// SPDX-License-Identifier: GPL-2.0
/* Wraps the operations on open files and directories. */
#include <linux/filelock.h>
#include <linux/iversion.h>
#include <linux/pagemap.h>
#include <linux/splice.h>

#include "internal.h"

struct file_operations hostcache_file_operations, hostcache_dir_operations;
static const struct file_operations *fuse_file, *fuse_dir;

static unsigned long *state_of(struct file *file)
{
	return &get_fuse_inode(file_inode(file))->state;
}

/*
 * FUSE truncates a file as it opens it. With O_RDONLY, the VFS would find out
 * only afterwards that the file is a running program, which must stay whole.
 */
static int open_and_truncate(struct inode *inode, struct file *file)
{
	int err = get_write_access(inode);

	if (err)
		return err;
	err = fuse_file->open(inode, file);
	put_write_access(inode);
	return err;
}

static int open(struct inode *inode, struct file *file)
{
	struct fuse_file *ff;
	int err;

	if (hostcache_may_open_locally(inode, file))
		return hostcache_open_locally(inode, file);
	if (file->f_flags & O_TRUNC)
		err = open_and_truncate(inode, file);
	else
		err = fuse_file->open(inode, file);
	if (err)
		return err;
	ff = file->private_data;
	assign_bit(HOSTCACHE_I_WATCHED, state_of(file), ff->open_flags & FOPEN_WATCHED);
	/* The server may just have found that the file cannot be cached. */
	if (!(ff->open_flags & FOPEN_WATCHED))
		hostcache_expire_attr(inode);
	return 0;
}

/* Writes have reached the host already, so a close mostly has nothing to do. */
static int flush(struct file *file, fl_owner_t owner)
{
	if (!test_bit(HOSTCACHE_I_LOCKED, state_of(file)) &&
	    !test_bit(HOSTCACHE_I_MAPPED, state_of(file)))
		return 0;
	return fuse_file->flush(file, owner);
}

static int release(struct inode *inode, struct file *file)
{
	if (!(file->f_mode & FMODE_WRITE))
		hostcache_cancel_open_on_host(file->private_data);
	return fuse_file->release(inode, file);
}

/*
 * Brings the size up to date, and returns whether the cached data may be read.
 * If the server has lost the file, the cache is all that is left of it.
 */
static bool may_read_cache(struct file *file)
{
	struct inode *inode = file_inode(file);

	return fuse_update_attributes(inode, file, STATX_SIZE) ||
	       hostcache_is_cached(inode);
}

static ssize_t read_iter(struct kiocb *iocb, struct iov_iter *to)
{
	struct fuse_io_priv io = FUSE_IO_PRIV_SYNC(iocb);
	struct file *file = iocb->ki_filp;
	int err;

	if (fuse_is_bad(file_inode(file)))
		return -EIO;
	if (may_read_cache(file))
		return generic_file_read_iter(iocb, to);
	if (!iov_iter_count(to))
		return 0;
	err = filemap_write_and_wait_range(file->f_mapping, iocb->ki_pos,
					   iocb->ki_pos + iov_iter_count(to) - 1);
	return err ?: fuse_direct_io(&io, to, &iocb->ki_pos, 0);
}

static ssize_t splice_read(struct file *file, loff_t *position,
			   struct pipe_inode_info *pipe, size_t size,
			   unsigned int flags)
{
	if (may_read_cache(file))
		return filemap_splice_read(file, position, pipe, size, flags);
	return copy_splice_read(file, position, pipe, size, flags);
}

static ssize_t write_iter(struct kiocb *iocb, struct iov_iter *from)
{
	/* Only FUSE's own way keeps in step with the pages of a mapping. */
	if (test_bit(HOSTCACHE_I_MAPPED, state_of(iocb->ki_filp)) &&
	    !(iocb->ki_flags & IOCB_APPEND))
		return fuse_file->write_iter(iocb, from);
	return hostcache_write(iocb, from);
}

static int mmap(struct file *file, struct vm_area_struct *area)
{
	if ((area->vm_flags & VM_SHARED) && (area->vm_flags & VM_MAYWRITE))
		set_bit(HOSTCACHE_I_MAPPED, state_of(file));
	return fuse_file->mmap(file, area);
}

static int posix_lock(struct file *file, int command, struct file_lock *lock)
{
	set_bit(HOSTCACHE_I_LOCKED, state_of(file));
	return hostcache_open_on_host(file->private_data) ?:
	       fuse_file->lock(file, command, lock);
}

/* A file that has no handle has no lock to drop. */
static int flock(struct file *file, int command, struct file_lock *lock)
{
	struct fuse_file *ff = file->private_data;

	if (lock_is_unlock(lock) && !ff->fh)
		return 0;
	return hostcache_open_on_host(ff) ?: fuse_file->flock(file, command, lock);
}

static int iterate(struct file *file, struct dir_context *context)
{
	struct inode *dir = file_inode(file);
	struct fuse_file *ff = file->private_data;

	if (!context->pos) {
		int err = fuse_update_attributes(dir, file, STATX_MTIME);

		/* For a directory that has been deleted, this is Linux's answer. */
		if (err)
			return err == -ESTALE ? -ENOENT : err;
		if (hostcache_is_cached(dir)) {
			ff->open_flags |= FOPEN_CACHE_DIR;
		} else {
			ff->open_flags &= ~FOPEN_CACHE_DIR;
			inode_inc_iversion(dir);
		}
	}
	return hostcache_ordered(fuse_dir->iterate_shared(file, context));
}

void hostcache_wrap_file_operations(const struct file_operations *file,
				    const struct file_operations *dir)
{
	fuse_file = file;
	hostcache_file_operations = *file;
	hostcache_file_operations.open = open;
	hostcache_file_operations.flush = flush;
	hostcache_file_operations.release = release;
	hostcache_file_operations.read_iter = read_iter;
	hostcache_file_operations.splice_read = splice_read;
	hostcache_file_operations.write_iter = write_iter;
	hostcache_file_operations.mmap = mmap;
	hostcache_file_operations.lock = posix_lock;
	hostcache_file_operations.flock = flock;

	fuse_dir = dir;
	hostcache_dir_operations = *dir;
	hostcache_dir_operations.iterate_shared = iterate;
}
