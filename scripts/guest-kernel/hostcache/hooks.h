/* SPDX-License-Identifier: GPL-2.0 */
/* The functions that hooks.patch calls from the rest of the kernel. */
#ifndef _HOSTCACHE_HOOKS_H
#define _HOSTCACHE_HOOKS_H

#include <linux/uidgid.h>

#include "protocol.h"

struct fuse_attr;
struct fuse_conn;
struct inode;
struct super_block;

/* The connection whose host has accepted the cache. A guest has only one. */
extern struct fuse_conn *hostcache_conn;

void hostcache_attach(struct super_block *sb);
void hostcache_attr_received(struct inode *inode, const struct fuse_attr *attr);
kuid_t hostcache_host_user_uid(kuid_t id);
kgid_t hostcache_host_user_gid(kgid_t id);

static inline bool hostcache_is_host_user(u32 id)
{
	return HOSTCACHE_HOST_USER_ID - id < HOSTCACHE_MAX_SERVERS;
}

#endif
