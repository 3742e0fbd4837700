/* SPDX-License-Identifier: GPL-2.0 */
/*
 * hostcache lets a guest keep a virtio-fs mount's names, attributes and data
 * with no timeout, because the server reports what others change on the host.
 *
 * It wraps FUSE's tables of operations and leaves FUSE's own files nearly as
 * they are, so that it applies to any 6.12.y.
 */
#ifndef _HOSTCACHE_INTERNAL_H
#define _HOSTCACHE_INTERNAL_H

#include "../fuse_i.h"
#include "hooks.h"

/* Further bits of fuse_inode.state, well clear of FUSE's own. */
enum {
	/* The latest attributes came with FUSE_ATTR_NO_XATTRS. */
	HOSTCACHE_I_NO_XATTRS = 24,
	/* The latest open came back with FOPEN_WATCHED. */
	HOSTCACHE_I_WATCHED,
	/* Someone has asked for a POSIX lock, which a close must release. */
	HOSTCACHE_I_LOCKED,
	/* The file has had a shared writable mapping, so may have dirty pages. */
	HOSTCACHE_I_MAPPED,
	/* The inode is a server's root, and a thread fetches that server's changes. */
	HOSTCACHE_I_SERVER,
};

/*
 * Whether the server will report a change of the inode's attributes, and has
 * reported none since they were fetched.
 */
static inline bool hostcache_is_cached(struct inode *inode)
{
	return READ_ONCE(get_fuse_inode(inode)->i_time);
}

/* Takes back FUSE's own invalidation of the attributes in @mask. */
static inline void hostcache_keep_attr(struct inode *inode, u32 mask)
{
	struct fuse_inode *fi = get_fuse_inode(inode);

	if (READ_ONCE(fi->inval_mask) & mask)
		set_mask_bits(&fi->inval_mask, mask, 0);
}

/* changes.c */
int hostcache_watch(struct dentry *server);
void hostcache_expire_attr(struct inode *inode);
unsigned int hostcache_epoch(void);
unsigned int hostcache_begin_request(void);
void hostcache_end_request(unsigned int epoch);

/*
 * Evaluates @call, which makes a request and puts the reply in the cache. No
 * change that is newer than the reply is applied in between.
 */
#define hostcache_ordered(call) ({				\
	unsigned int __epoch = hostcache_begin_request();	\
	__auto_type __result = (call);				\
								\
	hostcache_end_request(__epoch);				\
	__result;						\
})

/* file.c */
extern struct file_operations hostcache_file_operations;
extern struct file_operations hostcache_dir_operations;
void hostcache_wrap_file_operations(const struct file_operations *file,
				    const struct file_operations *dir);

/* local_open.c */
bool hostcache_may_open_locally(struct inode *inode, struct file *file);
int hostcache_open_locally(struct inode *inode, struct file *file);
bool hostcache_is_open_locally(struct inode *inode);
int hostcache_open_on_host(struct fuse_file *ff);
void hostcache_cancel_open_on_host(struct fuse_file *ff);

/* owner.c */
void hostcache_set_owners(u32 server, const struct hostcache_owners *owners);

/* write.c */
ssize_t hostcache_write(struct kiocb *iocb, struct iov_iter *from);

#endif
