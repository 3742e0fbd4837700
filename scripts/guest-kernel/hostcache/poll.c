// SPDX-License-Identifier: GPL-2.0
/*
 * Polls for the reply to a request, which is part of virtio_fs.c.
 *
 * Most replies come sooner than an interrupt, a work item and two task switches
 * take. When the host has no core to spare they do not, and polling only holds
 * up the server, so each miss doubles the number of requests that do without.
 */
#include <linux/sched/clock.h>

#define POLL_NS		NSEC_PER_MSEC
#define MAX_POLL_BACKOFF	255

/* These only steer a guess, so the CPUs share them with no lock. */
static unsigned int poll_backoff, polls_to_skip;

static bool is_worth_polling(struct fuse_req *req)
{
	if (req->fm->fc != hostcache_conn || test_bit(FR_BACKGROUND, &req->flags))
		return false;
	switch (req->in.h.opcode) {
	case FUSE_FSYNC:
	case FUSE_FSYNCDIR:
	case FUSE_SYNCFS:
	case FUSE_HOSTCACHE_CHANGES:
		return false;
	}
	if (polls_to_skip) {
		polls_to_skip--;
		return false;
	}
	return true;
}

/* Returns the position in the used ring to poll from. */
static unsigned int disable_interrupts(struct virtio_fs_vq *fsvq)
{
	unsigned int position;

	spin_lock(&fsvq->lock);
	position = virtqueue_enable_cb_prepare(fsvq->vq);
	virtqueue_disable_cb(fsvq->vq);
	spin_unlock(&fsvq->lock);
	return position;
}

static void hostcache_send_req(struct fuse_iqueue *fiq, struct fuse_req *req)
{
	/* Bulkhead's device has one queue for requests. */
	struct virtio_fs_vq *fsvq = &((struct virtio_fs *)fiq->priv)->vqs[VQ_REQUEST];
	unsigned int position;
	bool is_late = false;
	u64 deadline;

	if (!is_worth_polling(req)) {
		virtio_fs_send_req(fiq, req);
		return;
	}
	position = disable_interrupts(fsvq);
	virtio_fs_send_req(fiq, req);
	deadline = local_clock() + POLL_NS;
	for (;;) {
		while (!virtqueue_poll(fsvq->vq, position) && !need_resched() &&
		       !test_bit(FR_FINISHED, &req->flags) &&
		       !(is_late = local_clock() > deadline))
			barrier();
		/* This ends the requests that have a reply, and enables interrupts. */
		virtio_fs_requests_done_work(&fsvq->done_work);
		if (test_bit(FR_FINISHED, &req->flags) || is_late || need_resched())
			break;
		position = disable_interrupts(fsvq);
	}
	if (is_late) {
		polls_to_skip = poll_backoff;
		poll_backoff = min(2 * poll_backoff + 1, MAX_POLL_BACKOFF);
	} else {
		poll_backoff /= 2;
	}
}
