/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The messages on the channel to the runner, whose copy of these definitions is
 * in vmm/src/gateway/host_ports.rs. Each request gets one reply.
 */
#ifndef _HOSTNET_PROTOCOL_H
#define _HOSTNET_PROTOCOL_H

#include <linux/in6.h>
#include <linux/types.h>

enum hostnet_operation {
	HOSTNET_BIND = 1,
	HOSTNET_LISTEN = 2,
	HOSTNET_CLOSE = 3,
};

#define HOSTNET_UDP	(1 << 0)
#define HOSTNET_IPV6	(1 << 1)
#define HOSTNET_V6ONLY	(1 << 2)

struct hostnet_request {
	/* The socket's cookie. Only HOSTNET_BIND uses what follows the operation. */
	u64 socket;
	u32 operation;
	u16 flags;
	/* Zero lets the host choose. */
	u16 port;
	/* An IPv4 address is in its mapped form. */
	struct in6_addr address;
};

struct hostnet_reply {
	/* An errno, or zero. */
	u16 error;
	u16 port;
};

#endif
