// SPDX-License-Identifier: GPL-2.0
/*
 * Init joins the network namespace that it is in to the host's by writing
 * "DESCRIPTOR IFINDEX" to /proc/hostnet: its connection to the runner, and the
 * device that leads there.
 */
#include <linux/file.h>
#include <linux/nsproxy.h>
#include <linux/proc_fs.h>
#include <net/netns/generic.h>

#include "internal.h"

static unsigned int net_id;
/* Saves the lookup of a namespace's state in a guest that never needs it. */
static bool is_in_use __read_mostly;
static DEFINE_MUTEX(attach_lock);

struct hostnet *hostnet_of(const struct net *net)
{
	struct hostnet *state;

	if (!READ_ONCE(is_in_use))
		return NULL;
	state = net_generic(net, net_id);
	return smp_load_acquire(&state->channel) ? state : NULL;
}

static int attach(const char *text)
{
	struct net *net = current->nsproxy->net_ns;
	struct hostnet *state = net_generic(net, net_id);
	struct socket *channel;
	int descriptor, ifindex, err;

	if (!capable(CAP_SYS_ADMIN))
		return -EPERM;
	if (sscanf(text, "%d %d", &descriptor, &ifindex) != 2)
		return -EINVAL;
	channel = sockfd_lookup(descriptor, &err);
	if (!channel)
		return err;

	guard(mutex)(&attach_lock);
	err = state->channel ? -EBUSY : hostnet_extend_loopback(net, ifindex);
	if (err) {
		sockfd_put(channel);
		return err;
	}
	mutex_init(&state->channel_lock);
	xa_init(&state->bound);
	state->ifindex = ifindex;
	smp_store_release(&state->channel, channel);
	WRITE_ONCE(is_in_use, true);
	return 0;
}

static void before_exit(struct net *net)
{
	if (hostnet_of(net))
		hostnet_retract_loopback(net);
}

static void on_exit(struct net *net)
{
	struct hostnet *state = hostnet_of(net);

	if (state) {
		xa_destroy(&state->bound);
		sockfd_put(state->channel);
	}
}

static struct pernet_operations pernet_operations = {
	.pre_exit = before_exit,
	.exit = on_exit,
	.id = &net_id,
	.size = sizeof(struct hostnet),
};

static ssize_t write_attach(struct file *file, const char __user *source,
			    size_t length, loff_t *offset)
{
	char text[32] = {};

	if (length >= sizeof(text))
		return -EINVAL;
	if (copy_from_user(text, source, length))
		return -EFAULT;
	return attach(text) ?: length;
}

static const struct proc_ops proc_operations = { .proc_write = write_attach };

static int __init hostnet_init(void)
{
	int err = register_pernet_subsys(&pernet_operations);

	if (!err && !proc_create("hostnet", 0200, NULL, &proc_operations))
		err = -ENOMEM;
	return err;
}
device_initcall(hostnet_init);
