// SPDX-License-Identifier: GPL-2.0
/*
 * The host user's files in a bind must belong to the container's user, and also
 * to a process that has the host user's uid. An inode holds one owner, so such
 * a file gets a reserved id, which the VFS resolves for each caller. Containers
 * that share a guest have different users, so each server has such an id.
 */
#include <linux/cred.h>

#include "internal.h"

static struct hostcache_owners by_server[HOSTCACHE_MAX_SERVERS];

void hostcache_set_owners(u32 server, const struct hostcache_owners *owners)
{
	by_server[server % HOSTCACHE_MAX_SERVERS] = *owners;
}

static bool caller_is_host_user(const struct hostcache_owners *owners)
{
	return owners->host_uid != owners->container_uid &&
	       __kuid_val(current_fsuid()) == owners->host_uid;
}

kuid_t hostcache_host_user_uid(kuid_t id)
{
	struct hostcache_owners *owners =
		&by_server[HOSTCACHE_HOST_USER_ID - __kuid_val(id)];

	return caller_is_host_user(owners) ? current_fsuid() :
					     KUIDT_INIT(owners->container_uid);
}

kgid_t hostcache_host_user_gid(kgid_t id)
{
	struct hostcache_owners *owners =
		&by_server[HOSTCACHE_HOST_USER_ID - __kgid_val(id)];

	return caller_is_host_user(owners) ? current_fsgid() :
					     KGIDT_INIT(owners->container_gid);
}
