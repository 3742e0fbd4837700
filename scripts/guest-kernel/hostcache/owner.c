// SPDX-License-Identifier: GPL-2.0
/*
 * The host user's files in a bind must belong to the container's user, and also
 * to a process that has the host user's uid. An inode holds one owner, so such
 * a file gets HOSTCACHE_HOST_USER_ID, which the VFS resolves for each caller.
 */
#include <linux/cred.h>

#include "internal.h"

static struct hostcache_owners owners;

void hostcache_set_owners(const struct hostcache_owners *new)
{
	owners = *new;
}

static bool caller_is_host_user(void)
{
	return owners.host_uid != owners.container_uid &&
	       __kuid_val(current_fsuid()) == owners.host_uid;
}

kuid_t hostcache_host_user_uid(void)
{
	return caller_is_host_user() ? current_fsuid() :
				       KUIDT_INIT(owners.container_uid);
}

kgid_t hostcache_host_user_gid(void)
{
	return caller_is_host_user() ? current_fsgid() :
				       KGIDT_INIT(owners.container_gid);
}
