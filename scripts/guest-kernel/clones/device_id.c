// SPDX-License-Identifier: GPL-2.0
/*
 * Included by drivers/virtio/virtio_mmio.c.
 *
 * QEMU can save a VM that has vhost-user block devices, but no other vhost-user device. That front end only passes
 * queues and a configuration space through, so the host presents its other devices as block devices too, and puts
 * their true id in the configuration space. vmm/src/qemu/front_end.rs is the other side.
 */
#include <linux/elfnote.h>
#include <linux/virtio_ids.h>

#define TRUE_ID_MAGIC_OFFSET	48
#define TRUE_ID_OFFSET		52
#define TRUE_ID_MAGIC		0x44494842 /* "BHID" */

/* Tells the host that this kernel has the files of this directory. */
ELFNOTE32("Bulkhead", 1, 1);

static u32 clones_device_id(void __iomem *base)
{
	void __iomem *config = base + VIRTIO_MMIO_CONFIG;
	u32 id = readl(base + VIRTIO_MMIO_DEVICE_ID);

	if (id == VIRTIO_ID_BLOCK && readl(config + TRUE_ID_MAGIC_OFFSET) == TRUE_ID_MAGIC)
		return readl(config + TRUE_ID_OFFSET);
	return id;
}
