// SPDX-License-Identifier: GPL-2.0
/*
 * Writes go straight to the host, and add no page to the cache.
 *
 * FUSE's own way splits a write at a page that is not cached, which lets
 * another writer into the middle of an append. Here a write is one request, up
 * to the connection's max_write.
 */
#include <linux/highmem.h>
#include <linux/pagemap.h>
#include <linux/task_io_accounting_ops.h>
#include <linux/uio.h>

#include "internal.h"

/*
 * A write up to this size is copied, and updates the pages that are cached: a
 * database reads them again. A larger one is sent from the caller's memory.
 */
#define MAX_COPIED_WRITE	(16 * 1024)

static void drop_pages(struct address_space *mapping, loff_t start, loff_t end)
{
	if (mapping->nrpages)
		invalidate_inode_pages2_range(mapping, start >> PAGE_SHIFT,
					      end >> PAGE_SHIFT);
}

static void update_pages(struct address_space *mapping, loff_t position,
			 const char *data, size_t size)
{
	while (size && mapping->nrpages) {
		size_t offset = offset_in_page(position);
		size_t part = min(size, PAGE_SIZE - offset);
		struct page *page = find_lock_page(mapping, position >> PAGE_SHIFT);

		if (page) {
			if (PageUptodate(page))
				memcpy_to_page(page, offset, data, part);
			unlock_page(page);
			put_page(page);
		}
		position += part;
		data += part;
		size -= part;
	}
}

static ssize_t send_write(struct kiocb *iocb, const char *data, size_t size)
{
	struct inode *inode = file_inode(iocb->ki_filp);
	struct fuse_file *ff = iocb->ki_filp->private_data;
	struct fuse_write_in in = {
		.fh = ff->fh,
		.offset = iocb->ki_pos,
		.size = size,
		.flags = iocb->ki_flags & IOCB_APPEND ? O_APPEND : 0,
	};
	struct fuse_write_out out;
	FUSE_ARGS(args);

	if ((is_sxid(inode->i_mode) || !hostcache_is_cached(inode)) &&
	    !capable(CAP_FSETID))
		in.write_flags = FUSE_WRITE_KILL_SUIDGID;
	args.opcode = FUSE_WRITE;
	args.nodeid = ff->nodeid;
	args.in_numargs = 2;
	args.in_args[0].size = sizeof(in);
	args.in_args[0].value = &in;
	args.in_args[1].size = size;
	args.in_args[1].value = data;
	args.out_numargs = 1;
	args.out_args[0].size = sizeof(out);
	args.out_args[0].value = &out;
	return fuse_simple_request(ff->fm, &args) ?: min_t(size_t, out.size, size);
}

/* Returns -ENOMEM with nothing written if there is no room for the copies. */
static ssize_t write_copied(struct kiocb *iocb, struct iov_iter *from)
{
	struct address_space *mapping = iocb->ki_filp->f_mapping;
	unsigned int epoch = hostcache_epoch();
	size_t size = iov_iter_count(from);
	char *data = kmalloc(size, GFP_KERNEL | __GFP_NOWARN);
	ssize_t written;

	if (!data)
		return -ENOMEM;
	size = copy_from_iter(data, size, from);
	written = size ? send_write(iocb, data, size) : -EFAULT;
	iov_iter_revert(from, size - max_t(ssize_t, written, 0));
	if (written > 0) {
		if (!(iocb->ki_flags & IOCB_APPEND))
			update_pages(mapping, iocb->ki_pos, data, written);
		/* Someone may have written there since, and been reported. */
		if (epoch != hostcache_epoch())
			drop_pages(mapping, iocb->ki_pos, iocb->ki_pos + written - 1);
		iocb->ki_pos += written;
	}
	kfree(data);
	return written;
}

static ssize_t write_direct(struct kiocb *iocb, struct iov_iter *from)
{
	struct fuse_io_priv io = FUSE_IO_PRIV_SYNC(iocb);
	loff_t start = iocb->ki_pos;
	ssize_t written = fuse_direct_io(&io, from, &iocb->ki_pos, FUSE_DIO_WRITE);

	if (written > 0)
		drop_pages(iocb->ki_filp->f_mapping, start, iocb->ki_pos - 1);
	return written;
}

static ssize_t write_locked(struct kiocb *iocb, struct iov_iter *from)
{
	struct file *file = iocb->ki_filp;
	struct inode *inode = file_inode(file);
	struct fuse_inode *fi = get_fuse_inode(inode);
	bool is_append = iocb->ki_flags & IOCB_APPEND;
	bool knew_size;
	ssize_t result;
	loff_t start;

	if (is_append && !hostcache_is_cached(inode)) {
		result = fuse_update_attributes(inode, file, STATX_SIZE);
		if (result)
			return result;
	}
	result = generic_write_checks(iocb, from);
	if (result <= 0)
		return result;
	task_io_account_write(result);
	start = iocb->ki_pos;
	result = file_remove_privs(file);
	/* A dirty last page would be written back over what is appended to it. */
	if (!result && test_bit(HOSTCACHE_I_MAPPED, &fi->state))
		result = filemap_write_and_wait_range(file->f_mapping, start, LLONG_MAX);
	if (result)
		return result;

	knew_size = !(READ_ONCE(fi->inval_mask) & STATX_SIZE);
	result = -ENOMEM;
	if (iov_iter_count(from) <= MAX_COPIED_WRITE &&
	    !test_bit(HOSTCACHE_I_MAPPED, &fi->state))
		result = write_copied(iocb, from);
	if (result == -ENOMEM)
		result = write_direct(iocb, from);
	if (result <= 0)
		return result;

	/* The host chose the offset, which is later if others have appended. */
	if (is_append)
		drop_pages(file->f_mapping, start, LLONG_MAX);
	fuse_write_update_attr(inode, iocb->ki_pos, result);
	if (knew_size && !is_append)
		hostcache_keep_attr(inode, STATX_SIZE);
	/* The server may have cleared the setuid and setgid bits. */
	if (is_sxid(inode->i_mode))
		hostcache_expire_attr(inode);
	return result;
}

ssize_t hostcache_write(struct kiocb *iocb, struct iov_iter *from)
{
	struct inode *inode = file_inode(iocb->ki_filp);
	ssize_t written;

	if (fuse_is_bad(inode))
		return -EIO;
	inode_lock(inode);
	written = write_locked(iocb, from);
	inode_unlock(inode);
	return written > 0 ? generic_write_sync(iocb, written) : written;
}
