/* SPDX-License-Identifier: GPL-2.0 */
/*
 * What Bulkhead's file server adds to the FUSE protocol. The server's copy of
 * these definitions is in vmm/src/files/wire/hostcache.rs.
 */
#ifndef _HOSTCACHE_PROTOCOL_H
#define _HOSTCACHE_PROTOCOL_H

#include <linux/types.h>

/*
 * Offers the cache, with HOSTCACHE_VERSION as its only argument. Once a server
 * has accepted, each of its timeouts is either zero or for ever.
 *
 * Each directory in the file system's root is the root of one server. This
 * request and the next go to the server whose root they name.
 */
#define FUSE_HOSTCACHE_INIT	4097
#define HOSTCACHE_VERSION	1

/*
 * Waits for changes. The reply is a series of struct hostcache_change. The
 * request also says that all of the previous reply has been applied. It fails
 * with ESHUTDOWN once no container needs the server any more.
 */
#define FUSE_HOSTCACHE_CHANGES	4098

/* In fuse_attr.flags: the file has no extended attribute. */
#define FUSE_ATTR_NO_XATTRS	(1U << 31)

/* In fuse_open_out.open_flags: every change of the file's data is reported. */
#define FOPEN_WATCHED		(1U << 31)

/*
 * The uid and gid of a file that belongs to the host's user, from which each
 * server subtracts an index of its own. See owner.c.
 */
#define HOSTCACHE_HOST_USER_ID	0xfffffffdU
#define HOSTCACHE_MAX_SERVERS	32

enum hostcache_change_kind {
	/* The payload names an entry of the directory that has changed. */
	HOSTCACHE_ENTRY = 1,
	/* The node's attributes have changed. */
	HOSTCACHE_ATTRIBUTES = 2,
	/* The node's attributes have changed, and its data or its listing. */
	HOSTCACHE_CONTENTS = 3,
	/* An fsnotify event on the node, or on the entry that the payload names. */
	HOSTCACHE_EVENT = 4,
	/* The node has lost its last name. */
	HOSTCACHE_DELETED = 5,
	/* Anything may have changed. The mask is FS_Q_OVERFLOW if events were lost. */
	HOSTCACHE_ALL = 6,
	/* The payload is a struct hostcache_owners, and the mask the server's index. */
	HOSTCACHE_OWNERS = 7,
	/* The node is a directory, and the payload its path from the server's root. */
	HOSTCACHE_MOVED = 8,
};

/* The payload follows, padded to a multiple of eight bytes. */
struct hostcache_change {
	u64 nodeid;
	u32 kind;
	u32 mask;
	u32 cookie;
	u32 payload_size;
};

struct hostcache_owners {
	u32 host_uid;
	u32 container_uid;
	u32 container_gid;
};

#endif
