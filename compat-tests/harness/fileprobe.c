/* Makes the system calls that the mount tests need and busybox has no command for. It is linked
 * statically, to run in any guest.
 *
 *   fileprobe hold flock|fcntl FILE [START LENGTH]   waits for the lock, and keeps it until stdin ends
 *   fileprobe try flock|fcntl FILE [START LENGTH]    prints "free" or "held"
 *   fileprobe crowd FILE COUNT OTHER                 has COUNT processes wait for a lock, and then creates OTHER
 *   fileprobe rename FROM TO                         renames, without the fallback to a copy that mv has
 *   fileprobe map FILE TEXT                          overwrites the file's start through a shared mapping
 *   fileprobe await FILE TEXT                        prints "mapped", and ends when its mapping starts with TEXT
 *   fileprobe listen PATH                            prints "ready", and greets each client of a unix socket
 *   fileprobe dial PATH                              prints what a unix socket's server sends
 *   fileprobe setxattr FILE NAME VALUE
 *   fileprobe xattrs FILE                            prints each NAME=VALUE
 *   fileprobe socket PATH                            makes a unix socket, and connects to it
 *   fileprobe forward PORT PATH                      forwards TCP connections to a unix socket, half-close included
 *   fileprobe time PROGRAM [ARGUMENT...]             runs the program, and then prints the seconds that it took
 */
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <sys/xattr.h>
#include <time.h>
#include <unistd.h>

static char buffer[1 << 16];

/* Returns a system call's result, or exits if it failed. */
static long check(long result, const char *action) {
    if (result < 0) err(1, "%s", action);
    return result;
}

/* With `hold`, waits for the lock and keeps it until stdin ends. Without, only tries it. */
static void lock(int hold, const char *kind, const char *path, long start, long length) {
    int file = check(open(path, O_RDWR | O_CREAT, 0666), "open");
    struct flock range = {.l_type = F_WRLCK, .l_start = start, .l_len = length};
    if (hold) puts("waiting");
    int failed = strcmp(kind, "flock") ? fcntl(file, hold ? F_SETLKW : F_SETLK, &range)
                                       : flock(file, LOCK_EX | (hold ? 0 : LOCK_NB));
    if (failed && (hold || (errno != EAGAIN && errno != EACCES))) err(1, "lock");
    puts(hold ? "locked" : failed ? "held" : "free");
    while (hold && read(STDIN_FILENO, buffer, sizeof buffer) > 0) continue;
}

static void map(const char *path, const char *text) {
    int file = check(open(path, O_RDWR), "open");
    char *bytes = mmap(NULL, strlen(text), PROT_WRITE, MAP_SHARED, file, 0);
    if (bytes == MAP_FAILED) err(1, "mmap");
    memcpy(bytes, text, strlen(text));
    check(msync(bytes, strlen(text), MS_SYNC), "msync");
}

static void await_text(const char *path, const char *text) {
    int file = check(open(path, O_RDONLY), "open");
    char *bytes = mmap(NULL, strlen(text), PROT_READ, MAP_SHARED, file, 0);
    if (bytes == MAP_FAILED) err(1, "mmap");
    for (puts("mapped"); memcmp(bytes, text, strlen(text));) usleep(10000);
}

static void print_xattrs(const char *path) {
    char value[256], *end = buffer + check(listxattr(path, buffer, sizeof buffer), "listxattr");
    for (char *name = buffer; name < end; name += strlen(name) + 1) {
        int length = check(getxattr(path, name, value, sizeof value), "getxattr");
        printf("%s=%.*s\n", name, length, value);
    }
}

static int listen_at(const void *address, socklen_t size) {
    int listener = check(socket(((struct sockaddr *)address)->sa_family, SOCK_STREAM, 0), "socket");
    check(bind(listener, address, size), "bind");
    check(listen(listener, 64), "listen");
    return listener;
}

static struct sockaddr_un address_of(const char *path) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strncpy(address.sun_path, path, sizeof address.sun_path - 1);
    return address;
}

static int connect_to(const char *path) {
    struct sockaddr_un address = address_of(path);
    int connection = check(socket(AF_UNIX, SOCK_STREAM, 0), "socket");
    check(connect(connection, (void *)&address, sizeof address), "connect");
    return connection;
}

static _Noreturn void greet_clients(const char *path) {
    struct sockaddr_un address = address_of(path);
    int listener = listen_at(&address, sizeof address);
    for (puts("ready");;) {
        int client = check(accept(listener, NULL, NULL), "accept");
        dprintf(client, "hello\n");
        close(client);
    }
}

/* Copies one direction of a connection, and passes its end on as a half-close. */
static _Noreturn void copy_and_exit(int from, int to) {
    long length;
    while ((length = read(from, buffer, sizeof buffer)) > 0)
        if (send(to, buffer, length, MSG_NOSIGNAL) != length) break;
    shutdown(to, SHUT_WR);
    _exit(0);
}

static _Noreturn void forward(int port, const char *path) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(port)};
    int listener = listen_at(&address, sizeof address);
    signal(SIGCHLD, SIG_IGN);
    signal(SIGTERM, _exit);
    puts("ready");
    for (;;) {
        int outer = check(accept(listener, NULL, NULL), "accept");
        if (check(fork(), "fork") == 0) {
            int inner = connect_to(path);
            if (check(fork(), "fork") == 0) copy_and_exit(outer, inner);
            copy_and_exit(inner, outer);
        }
        close(outer);
    }
}

static void crowd(const char *path, int count, const char *other) {
    int held = check(open(path, O_CREAT | O_RDWR, 0644), "open"), ready[2];
    check(flock(held, LOCK_EX), "flock");
    check(pipe(ready), "pipe");
    for (char byte; count > 0; count--) {
        if (check(fork(), "fork") == 0) {
            close(held);
            int own = check(open(path, O_RDWR), "open");
            check(write(ready[1], "", 1), "write");
            _exit(check(flock(own, LOCK_SH), "flock"));
        }
        check(read(ready[0], &byte, 1), "read");
    }
    close(check(open(other, O_CREAT | O_RDWR, 0644), "open"));
    check(flock(held, LOCK_UN), "flock");
    for (int status; wait(&status) > 0;) {
        if (status) errx(1, "a waiter ended with wait status %#x", status);
    }
    puts("usable");
}

static double now(void) {
    struct timespec time;
    check(clock_gettime(CLOCK_MONOTONIC, &time), "clock_gettime");
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void time_program(char **words) {
    int status;
    double start = now();
    if (check(fork(), "fork") == 0) {
        execvp(words[0], words);
        _exit(127);
    }
    check(wait(&status), "wait");
    if (status) errx(1, "%s ended with wait status %#x", words[0], status);
    printf("%.6f\n", now() - start);
}

int main(int count, char **words) {
    setlinebuf(stdout);
    if (count < 3) errx(2, "too few arguments");
    char *verb = words[1];
    int hold = !strcmp(verb, "hold");
    if ((hold || !strcmp(verb, "try")) && (count == 4 || count == 6)) {
        lock(hold, words[2], words[3], count == 6 ? atol(words[4]) : 0, count == 6 ? atol(words[5]) : 0);
    } else if (!strcmp(verb, "crowd") && count == 5) {
        crowd(words[2], atoi(words[3]), words[4]);
    } else if (!strcmp(verb, "rename") && count == 4) {
        check(rename(words[2], words[3]), "rename");
    } else if (!strcmp(verb, "map") && count == 4) {
        map(words[2], words[3]);
    } else if (!strcmp(verb, "await") && count == 4) {
        await_text(words[2], words[3]);
    } else if (!strcmp(verb, "listen")) {
        greet_clients(words[2]);
    } else if (!strcmp(verb, "dial")) {
        fwrite(buffer, 1, check(read(connect_to(words[2]), buffer, sizeof buffer), "read"), stdout);
    } else if (!strcmp(verb, "setxattr") && count == 5) {
        check(setxattr(words[2], words[3], words[4], strlen(words[4]), 0), "setxattr");
    } else if (!strcmp(verb, "xattrs")) {
        print_xattrs(words[2]);
    } else if (!strcmp(verb, "socket")) {
        struct sockaddr_un address = address_of(words[2]);
        listen_at(&address, sizeof address);
        connect_to(words[2]);
    } else if (!strcmp(verb, "forward") && count == 4) {
        forward(atoi(words[2]), words[3]);
    } else if (!strcmp(verb, "time")) {
        time_program(words + 2);
    } else {
        errx(2, "unknown request: %s", verb);
    }
}
