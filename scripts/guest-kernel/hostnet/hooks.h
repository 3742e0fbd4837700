/* SPDX-License-Identifier: GPL-2.0 */
/* The functions that hooks.patch calls from net/socket.c. */
#ifndef _HOSTNET_HOOKS_H
#define _HOSTNET_HOOKS_H

#include <linux/net.h>

/* These two take the place of the socket's own operations, and call them. */
int hostnet_bind(struct socket *sock, struct sockaddr *address, int length);
int hostnet_listen(struct socket *sock, int backlog);
void hostnet_release(struct socket *sock);

#endif
