// SPDX-License-Identifier: GPL-2.0
/*
 * Binds, listens on and closes each TCP or UDP port on the host too, before the
 * system call returns. The caller gets the host's error if that fails.
 */
#include <linux/sock_diag.h>
#include <linux/workqueue.h>
#include <net/inet_sock.h>
#include <net/ipv6.h>

#include "internal.h"
#include "protocol.h"

/* A port that the host chooses may be in use by one of our own connections. */
#define MAX_TRIES_FOR_ANY_PORT	16

struct exchange {
	struct work_struct work;
	struct hostnet *state;
	struct hostnet_request *request;
	struct hostnet_reply reply;
};

static void run_exchange(struct work_struct *work)
{
	struct exchange *exchange = container_of(work, struct exchange, work);
	struct hostnet *state = exchange->state;
	struct kvec out = { exchange->request, sizeof(*exchange->request) };
	struct kvec in = { &exchange->reply, sizeof(exchange->reply) };
	struct msghdr sent = { .msg_flags = MSG_NOSIGNAL }, received = {};

	guard(mutex)(&state->channel_lock);
	if (kernel_sendmsg(state->channel, &sent, &out, 1, out.iov_len) != out.iov_len ||
	    kernel_recvmsg(state->channel, &received, &in, 1, in.iov_len,
			   MSG_WAITALL) != in.iov_len)
		exchange->reply.error = ENETDOWN;
}

/*
 * Returns the port in the reply, or a negative errno. A worker does the I/O,
 * because a signal to the caller would end it between request and reply.
 */
static int ask_host(struct hostnet *state, struct hostnet_request *request)
{
	struct exchange exchange = { .state = state, .request = request };

	INIT_WORK_ONSTACK(&exchange.work, run_exchange);
	queue_work(system_unbound_wq, &exchange.work);
	flush_work(&exchange.work);
	destroy_work_on_stack(&exchange.work);
	if (exchange.reply.error)
		return -min_t(int, exchange.reply.error, MAX_ERRNO);
	return exchange.reply.port;
}

static int tell_host(struct hostnet *state, u64 cookie, u32 operation)
{
	struct hostnet_request request = { .socket = cookie, .operation = operation };

	return min(ask_host(state, &request), 0);
}

/* Returns the namespace's state, if this socket's port belongs on the host. */
static struct hostnet *state_for(const struct sock *sk)
{
	if (!sk || sk->sk_kern_sock || !(sk_is_tcp(sk) || sk_is_udp(sk)))
		return NULL;
	return hostnet_of(sock_net(sk));
}

/*
 * Describes a bind in @request, and returns where @address has its port. It
 * returns NULL for a malformed address, and for one that cannot reach the host.
 */
static __be16 *describe(struct sock *sk, struct sockaddr *address, int length,
			struct hostnet_request *request)
{
	struct sockaddr_in6 *v6 = (struct sockaddr_in6 *)address;
	struct sockaddr_in *v4 = (struct sockaddr_in *)address;

	request->flags = sk_is_udp(sk) ? HOSTNET_UDP : 0;
	if (sk->sk_family == AF_INET) {
		if (length < sizeof(*v4) || v4->sin_family != AF_INET ||
		    ipv4_is_multicast(v4->sin_addr.s_addr))
			return NULL;
		ipv6_addr_set_v4mapped(v4->sin_addr.s_addr, &request->address);
		return &v4->sin_port;
	}
	if (length < SIN6_LEN_RFC2133 || v6->sin6_family != AF_INET6 ||
	    ipv6_addr_is_multicast(&v6->sin6_addr))
		return NULL;
	request->flags |= HOSTNET_IPV6 | (sk->sk_ipv6only ? HOSTNET_V6ONLY : 0);
	request->address = v6->sin6_addr;
	return &v6->sin6_port;
}

int hostnet_bind(struct socket *sock, struct sockaddr *address, int length)
{
	const struct proto_ops *ops = READ_ONCE(sock->ops);
	struct hostnet_request request = { .operation = HOSTNET_BIND };
	struct hostnet *state = state_for(sock->sk);
	struct sock *sk = sock->sk;
	__be16 *port = NULL;
	int tries, err;

	if (state && !inet_sk(sk)->inet_num)
		port = describe(sk, address, length, &request);
	if (!port || (!*port && inet_test_bit(BIND_ADDRESS_NO_PORT, sk)))
		return ops->bind(sock, address, length);

	request.socket = sock_gen_cookie(sk);
	request.port = ntohs(*port);
	/* This fails if another thread is binding the same socket. */
	err = xa_insert(&state->bound, request.socket, xa_mk_value(0), GFP_KERNEL);
	if (err)
		return err == -EBUSY ? -EINVAL : err;
	for (tries = request.port ? 1 : MAX_TRIES_FOR_ANY_PORT; tries; tries--) {
		err = ask_host(state, &request);
		if (err < 0)
			break;
		*port = htons(err);
		err = ops->bind(sock, address, length);
		if (!err)
			return 0;
		tell_host(state, request.socket, HOSTNET_CLOSE);
		if (err != -EADDRINUSE)
			break;
	}
	xa_erase(&state->bound, request.socket);
	return err;
}

int hostnet_listen(struct socket *sock, int backlog)
{
	const struct proto_ops *ops = READ_ONCE(sock->ops);
	struct hostnet *state = state_for(sock->sk);
	struct sock *sk = sock->sk;
	int err = 0;

	if (!state || !sk_is_tcp(sk) || sk->sk_state != TCP_CLOSE)
		return ops->listen(sock, backlog);
	if (!inet_sk(sk)->inet_num) {
		struct sockaddr_in6 any = { .sin6_family = sk->sk_family };

		err = hostnet_bind(sock, (struct sockaddr *)&any, sizeof(any));
	}
	/* We listen first, so that the host's first client is not refused. */
	err = err ?: ops->listen(sock, backlog);
	if (err || !xa_load(&state->bound, sock_gen_cookie(sk)))
		return err;
	err = tell_host(state, sock_gen_cookie(sk), HOSTNET_LISTEN);
	if (err)
		kernel_sock_shutdown(sock, SHUT_RD);
	return err;
}

void hostnet_release(struct socket *sock)
{
	struct hostnet *state = state_for(sock->sk);
	u64 cookie = state ? atomic64_read(&sock->sk->sk_cookie) : 0;

	if (cookie && xa_erase(&state->bound, cookie))
		tell_host(state, cookie, HOSTNET_CLOSE);
}
