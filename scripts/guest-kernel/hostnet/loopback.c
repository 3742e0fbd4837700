// SPDX-License-Identifier: GPL-2.0
/*
 * Extends the loopback device to the host. The namespace has the host's
 * addresses, so whatever is sent to them loops back. A packet that then finds no
 * socket goes to the runner, and one that the runner sends from such an address
 * arrives as if on the loopback device.
 */
#include <linux/netfilter.h>
#include <linux/netfilter_ipv4.h>
#include <linux/netfilter_ipv6.h>
#include <linux/rtnetlink.h>
#include <net/addrconf.h>
#include <net/inet_hashtables.h>
#include <net/netfilter/nf_socket.h>
#include <net/route.h>

#include "internal.h"

/* The mark of a packet from the runner, which must not go back there. */
#define FROM_HOST_MARK	0x686f7374

/* Whether this is a unicast packet of TCP or UDP that no socket here takes. */
static bool is_for_host(struct sk_buff *skb, const struct nf_hook_state *hook)
{
	bool is_ipv4 = hook->pf == NFPROTO_IPV4;
	u8 protocol = is_ipv4 ? ip_hdr(skb)->protocol : ipv6_hdr(skb)->nexthdr;
	struct sock *sk;

	if ((protocol != IPPROTO_TCP && protocol != IPPROTO_UDP) ||
	    skb->pkt_type != PACKET_HOST)
		return false;
	sk = is_ipv4 ? nf_sk_lookup_slow_v4(hook->net, skb, hook->in) :
		       nf_sk_lookup_slow_v6(hook->net, skb, hook->in);
	if (sk)
		sock_gen_put(sk);
	return !sk;
}

static unsigned int local_in(void *unused, struct sk_buff *skb,
			     const struct nf_hook_state *hook)
{
	struct hostnet *state = hostnet_of(hook->net);
	struct net_device *device;

	if (!state || !(hook->in->flags & IFF_LOOPBACK) ||
	    skb->mark == FROM_HOST_MARK || !is_for_host(skb, hook))
		return NF_ACCEPT;
	device = dev_get_by_index_rcu(hook->net, state->ifindex);
	if (!device || (!skb_is_gso(skb) && skb->len > device->mtu) ||
	    skb_cow_head(skb, LL_RESERVED_SPACE(device)))
		return NF_DROP;
	skb_dst_drop(skb);
	nf_reset_ct(skb);
	skb_clear_tstamp(skb);
	skb->dev = device;
	if (dev_hard_header(skb, device, ntohs(skb->protocol), device->dev_addr,
			    NULL, skb->len) < 0)
		return NF_DROP;
	dev_queue_xmit(skb);
	return NF_STOLEN;
}

static const struct nf_hook_ops hooks[] = {
	{
		.hook = local_in,
		.pf = NFPROTO_IPV4,
		.hooknum = NF_INET_LOCAL_IN,
		.priority = NF_IP_PRI_LAST,
	},
	{
		.hook = local_in,
		.pf = NFPROTO_IPV6,
		.hooknum = NF_INET_LOCAL_IN,
		.priority = NF_IP6_PRI_LAST,
	},
};

/*
 * Gives an IPv4 packet between two of our addresses the route that a looped one
 * has. Routing it as input would drop it for its source.
 */
static bool route_locally(struct net *net, struct sk_buff *skb)
{
	struct flowi4 flow = { .daddr = ip_hdr(skb)->daddr };
	struct rtable *route;

	if (inet_addr_type(net, ip_hdr(skb)->saddr) != RTN_LOCAL ||
	    inet_addr_type(net, flow.daddr) != RTN_LOCAL)
		return false;
	route = ip_route_output_key(net, &flow);
	if (IS_ERR(route))
		return false;
	skb_dst_drop(skb);
	skb_dst_set(skb, &route->dst);
	return true;
}

static rx_handler_result_t receive(struct sk_buff **received)
{
	struct sk_buff *skb = skb_share_check(*received, GFP_ATOMIC);
	bool is_looped = false;
	struct net *net;

	if (!skb)
		return RX_HANDLER_CONSUMED;
	*received = skb;
	net = dev_net(skb->dev);
	if (skb->protocol == htons(ETH_P_IP))
		is_looped = pskb_may_pull(skb, sizeof(struct iphdr)) &&
			    route_locally(net, skb);
	else if (skb->protocol == htons(ETH_P_IPV6))
		is_looped = pskb_may_pull(skb, sizeof(struct ipv6hdr)) &&
			    ipv6_chk_addr(net, &ipv6_hdr(skb)->saddr, NULL, 0);
	if (!is_looped)
		return RX_HANDLER_PASS;
	skb->dev = net->loopback_dev;
	skb->mark = FROM_HOST_MARK;
	return RX_HANDLER_ANOTHER;
}

int hostnet_extend_loopback(struct net *net, int ifindex)
{
	struct net_device *device;
	int err = nf_register_net_hooks(net, hooks, ARRAY_SIZE(hooks));

	if (err)
		return err;
	rtnl_lock();
	device = __dev_get_by_index(net, ifindex);
	err = device ? netdev_rx_handler_register(device, receive, NULL) : -ENODEV;
	rtnl_unlock();
	if (err)
		hostnet_retract_loopback(net);
	return err;
}

/* The device's handler goes with the device. */
void hostnet_retract_loopback(struct net *net)
{
	nf_unregister_net_hooks(net, hooks, ARRAY_SIZE(hooks));
}
