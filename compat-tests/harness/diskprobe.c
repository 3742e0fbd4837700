/* Measures a block device past the guest's page cache, for scripts/bench-disk. It is linked
 * statically, to run in any guest.
 *
 *   diskprobe DEVICE    prints "ready", and then runs one test for each line of its input
 *
 * A line is "read|write random|sequential BLOCK_BYTES DEPTH COUNT". The answer is "done" and the
 * nanoseconds that the test took. It uses only REGION_BYTES at REGION_START, which in a container's
 * own disk the file system has not used yet.
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define REGION_START (41L << 30)
#define REGION_BYTES (128L << 20)
enum { MAX_DEPTH = 32, MAX_BLOCK = 1 << 20, HUGE_PAGE = 2 << 20 };

struct test {
    int opcode, is_random, depth;
    long block, count;
};

static long nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000L + now.tv_nsec;
}

/* Returns MAX_BLOCK bytes in one huge page. Ordinary pages may be scattered, more so in one guest than
 * in the other, and a large write from scattered pages takes up to twice as long on either device. */
static char *contiguous_buffers(void) {
    char *buffers = aligned_alloc(HUGE_PAGE, HUGE_PAGE);
    if (!buffers || madvise(buffers, HUGE_PAGE, MADV_HUGEPAGE)) err(1, "get a huge page");
    return memset(buffers, 1, MAX_BLOCK);
}

/* Keeps `depth` requests in flight until `count` have completed. */
static void run(aio_context_t context, int device, char *buffers, struct test test) {
    struct iocb requests[MAX_DEPTH], *idle[MAX_DEPTH];
    struct io_event events[MAX_DEPTH];
    long submitted = 0, completed = 0, idle_count = test.depth;
    for (int index = 0; index < test.depth; index++) {
        requests[index] = (struct iocb){.aio_fildes = device,
                                        .aio_lio_opcode = test.opcode,
                                        .aio_buf = (uintptr_t)(buffers + index * test.block),
                                        .aio_nbytes = test.block};
        idle[index] = &requests[index];
    }
    while (completed < test.count) {
        if (idle_count > test.count - submitted) idle_count = test.count - submitted;
        for (int index = 0; index < idle_count; index++, submitted++) {
            long number = test.is_random ? random() : submitted;
            idle[index]->aio_offset = REGION_START + number * test.block % REGION_BYTES;
        }
        if (syscall(SYS_io_submit, context, idle_count, idle) != idle_count) err(1, "submit");
        idle_count = syscall(SYS_io_getevents, context, 1, test.depth, events, NULL);
        if (idle_count < 0) err(1, "wait");
        for (int index = 0; index < idle_count; index++, completed++) {
            if (events[index].res != test.block) errx(1, "a request failed");
            idle[index] = (struct iocb *)(uintptr_t)events[index].obj;
        }
    }
}

int main(int count, char **arguments) {
    if (count != 2) errx(2, "usage: diskprobe DEVICE");
    int device = open(arguments[1], O_RDWR | O_DIRECT);
    aio_context_t context = 0;
    if (device < 0 || syscall(SYS_io_setup, MAX_DEPTH, &context)) err(1, "%s", arguments[1]);
    char *buffers = contiguous_buffers(), verb[8], order[16];
    struct test test;
    dprintf(STDOUT_FILENO, "ready\n");
    while (scanf("%7s %15s %ld %d %ld", verb, order, &test.block, &test.depth, &test.count) == 5) {
        if (test.depth > MAX_DEPTH || test.block * test.depth > MAX_BLOCK) errx(2, "too large");
        test.opcode = strcmp(verb, "read") ? IOCB_CMD_PWRITE : IOCB_CMD_PREAD;
        test.is_random = !strcmp(order, "random");
        long start = nanoseconds();
        run(context, device, buffers, test);
        dprintf(STDOUT_FILENO, "done %ld.\n", nanoseconds() - start);
    }
}
