/* Watches and disturbs the wall clock. It is linked statically, to run in any guest.
 *
 *   clockprobe watch FILE    writes to FILE ten times a second, and each time prints AGE LOW HIGH
 *   clockprobe step SECONDS  steps the clock by a whole number of seconds, which may be negative
 *
 * All three are microseconds. AGE is the clock's time less that of the file which was just written.
 * The wall clock's distance from the monotonic one lies between LOW and HIGH. Only a step changes
 * that distance: a slew acts on both clocks alike.
 */
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/timex.h>
#include <time.h>
#include <unistd.h>

static long microseconds(struct timespec time) {
    return time.tv_sec * 1000000 + time.tv_nsec / 1000;
}

static long now(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return microseconds(time);
}

static _Noreturn void watch(const char *path) {
    int file = open(path, O_WRONLY | O_CREAT, 0666);
    for (struct stat status;; usleep(100000)) {
        if (pwrite(file, "x", 1, 0) != 1 || fstat(file, &status)) err(1, "%s", path);
        long before = now(CLOCK_MONOTONIC), wall = now(CLOCK_REALTIME), after = now(CLOCK_MONOTONIC);
        /* Each reading is rounded down, by up to a microsecond. */
        printf("%ld %ld %ld\n", wall - microseconds(status.st_mtim), wall - after - 1, wall - before + 1);
    }
}

int main(int count, char **words) {
    setlinebuf(stdout);
    if (count == 3 && !strcmp(words[1], "watch")) watch(words[2]);
    if (count != 3 || strcmp(words[1], "step")) errx(2, "unknown request");
    struct timex step = {.modes = ADJ_SETOFFSET, .time.tv_sec = atol(words[2])};
    if (adjtimex(&step) < 0) err(1, "adjtimex");
}
