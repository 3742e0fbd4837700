/* SPDX-License-Identifier: GPL-2.0 */
/*
 * hostnet makes a network namespace act as a part of the host's, for
 * `docker run --network host`. Each port that is bound in it is bound on the
 * host too (ports.c), and its loopback device extends to the host (loopback.c).
 */
#ifndef _HOSTNET_INTERNAL_H
#define _HOSTNET_INTERNAL_H

#include <linux/mutex.h>
#include <linux/xarray.h>
#include <net/net_namespace.h>

#include "hooks.h"

/* The state of one network namespace. */
struct hostnet {
	/* The connection to the runner, or NULL in an ordinary namespace. */
	struct socket *channel;
	/* Is held from a request on the channel until its reply. */
	struct mutex channel_lock;
	/* The cookies of the sockets whose ports the host has bound. */
	struct xarray bound;
	/* The device that leads to the runner. */
	int ifindex;
};

/* attach.c. Returns NULL for an ordinary namespace. */
struct hostnet *hostnet_of(const struct net *net);

/* loopback.c */
int hostnet_extend_loopback(struct net *net, int ifindex);
void hostnet_retract_loopback(struct net *net);

#endif
