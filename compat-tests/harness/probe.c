/* The server and the clients of the network tests. It is linked statically, to run in any guest.
 *
 *   probe serve PORT                      serves every client below, and echoes datagrams
 *   probe peer ADDRESS PORT               prints the address that the server sees
 *   probe upload ADDRESS PORT BYTES       sends, half-closes, prints how much arrived intact
 *   probe download ADDRESS PORT BYTES     prints how much arrived intact
 *   probe late ADDRESS PORT BYTES         sends only after the server has half-closed
 *   probe send-and-exit ADDRESS PORT BYTES    sends, and exits without waiting for a reply
 *   probe crowd ADDRESS PORT COUNT        opens COUNT connections, then prints how many of them echo
 *   probe short ADDRESS PORT COUNT        makes COUNT requests, each on a new connection; prints the answered
 *   probe datagram ADDRESS PORT BYTES     prints the size of an intact echo
 *   probe order ADDRESS PORT BYTES ADDRESS PORT    makes the first server upload to the second
 *
 * An address is IPv4 or IPv6. The server logs "received BYTES" for each stream. With
 * PROBE_UNCHECKED set, data is counted but not checked.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <netdb.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

/* CHUNK, LINE and STACK are sizes in bytes. WORDS is the number of 64-bit words in a chunk. */
enum { CHUNK = 128 << 10, WORDS = CHUNK / 8, LINE = 128, STACK = 64 << 10 };
/* Whether streams carry the pattern and are compared with it. */
static int checked;

/* Fills in the chunk at `offset` of a stream. No two words of a stream are alike, so a lost,
 * repeated or misplaced piece shows. */
static void fill_pattern(uint64_t *words, long offset) {
    for (long index = 0; index < WORDS; index++)
        words[index] = (uint64_t)(offset / 8 + index + 1) * 0x9e3779b97f4a7c15u;
}

static void send_stream(int connection, long size) {
    uint64_t *words = calloc(1, CHUNK);
    for (long offset = 0; offset < size; offset += CHUNK) {
        long length = size - offset < CHUNK ? size - offset : CHUNK;
        if (checked) fill_pattern(words, offset);
        if (send(connection, words, length, 0) != length) break;
    }
    free(words);
}

/* Returns the stream's size, or -1 if it was damaged or reset. */
static long receive_stream(int connection) {
    uint64_t *words = malloc(CHUNK), *wanted = malloc(CHUNK);
    long size = 0, length;
    while ((length = recv(connection, words, CHUNK, MSG_WAITALL)) > 0) {
        if (checked) fill_pattern(wanted, size);
        if (checked && memcmp(words, wanted, length)) break;
        size += length;
    }
    free(words);
    free(wanted);
    return length ? -1 : size;
}

/* Reads one byte at a time, so that what follows the line stays in the socket. */
static char *read_line(int connection, char line[LINE]) {
    int length = 0;
    while (length < LINE - 1 && read(connection, line + length, 1) == 1 && line[length] != '\n')
        length++;
    line[length] = 0;
    return line;
}

static struct addrinfo parse_address(const char *address, int port) {
    struct addrinfo parsed = {.ai_addr = calloc(1, sizeof(struct sockaddr_in6))};
    struct sockaddr_in *four = (void *)parsed.ai_addr;
    struct sockaddr_in6 *six = (void *)parsed.ai_addr;
    int is_six = strchr(address, ':') != NULL;
    parsed.ai_family = parsed.ai_addr->sa_family = is_six ? AF_INET6 : AF_INET;
    parsed.ai_addrlen = is_six ? sizeof *six : sizeof *four;
    /* The port has the same place in both. */
    four->sin_port = htons(port);
    if (inet_pton(parsed.ai_family, address, is_six ? (void *)&six->sin6_addr : &four->sin_addr) != 1)
        errx(2, "not an address: %s", address);
    return parsed;
}

static int connect_to(const char *address, int port, int type) {
    struct addrinfo to = parse_address(address, port);
    int connection = socket(to.ai_family, type, 0);
    if (connection < 0 || connect(connection, to.ai_addr, to.ai_addrlen)) err(1, "connect");
    free(to.ai_addr);
    return connection;
}

/* Sends a stream, and returns the size that the server says it received intact. */
static long upload(int connection, long size) {
    char line[LINE];
    dprintf(connection, "receive\n");
    send_stream(connection, size);
    shutdown(connection, SHUT_WR);
    return atol(read_line(connection, line));
}

/* Serves one TCP connection, whose first line is the client's request. */
static void *serve_connection(void *argument) {
    int connection = (intptr_t)argument, port;
    char line[LINE], address[INET6_ADDRSTRLEN];
    long size;
    read_line(connection, line);
    if (!strcmp(line, "peer")) {
        struct sockaddr_in6 peer;
        getpeername(connection, (void *)&peer, &(socklen_t){sizeof peer});
        void *host = peer.sin6_family == AF_INET6 ? (void *)&peer.sin6_addr
                                                  : &((struct sockaddr_in *)&peer)->sin_addr;
        dprintf(connection, "%s\n", inet_ntop(peer.sin6_family, host, address, sizeof address));
    } else if (!strcmp(line, "echo")) {
        while (*read_line(connection, line)) dprintf(connection, "%s\n", line);
    } else if (!strcmp(line, "receive") || !strcmp(line, "late")) {
        if (!strcmp(line, "late")) shutdown(connection, SHUT_WR);
        size = receive_stream(connection);
        dprintf(STDOUT_FILENO, "received %ld\n", size);
        dprintf(connection, "%ld\n", size);
    } else if (sscanf(line, "send %ld", &size) == 1) {
        send_stream(connection, size);
    } else if (sscanf(line, "order %ld %15s %d", &size, address, &port) == 3) {
        int onward = connect_to(address, port, SOCK_STREAM);
        dprintf(connection, "%ld\n", upload(onward, size));
        close(onward);
    }
    close(connection);
    return NULL;
}

static void *echo_datagrams(void *argument) {
    static char data[CHUNK];
    for (int endpoint = (intptr_t)argument;;) {
        struct sockaddr_in6 peer;
        socklen_t size = sizeof peer;
        long length = recvfrom(endpoint, data, CHUNK, 0, (void *)&peer, &size);
        if (length >= 0) sendto(endpoint, data, length, 0, (void *)&peer, size);
    }
    return NULL;
}

/* Runs `work` on a detached thread. Its stack is small, because a test opens a thousand. */
static void spawn(void *(*work)(void *), int descriptor) {
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    if (pthread_create(&thread, &attributes, work, (void *)(intptr_t)descriptor))
        errx(1, "no more threads");
}

/* Listens for TCP and UDP on every IPv4 address, or only on PROBE_ADDRESS if that is set. */
static _Noreturn void serve(int port) {
    struct addrinfo at = parse_address(getenv("PROBE_ADDRESS") ?: "0.0.0.0", port);
    int listener = socket(at.ai_family, SOCK_STREAM, 0), endpoint = socket(at.ai_family, SOCK_DGRAM, 0);
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (bind(listener, at.ai_addr, at.ai_addrlen) || listen(listener, 4096) ||
        bind(endpoint, at.ai_addr, at.ai_addrlen))
        err(1, "listen");
    signal(SIGTERM, _exit);
    spawn(echo_datagrams, endpoint);
    dprintf(STDOUT_FILENO, "ready\n");
    for (;;) {
        int connection = accept(listener, NULL, NULL);
        if (connection < 0) err(1, "accept");
        spawn(serve_connection, connection);
    }
}

/* Holds `count` connections open at once, and returns how many echo their own number. */
static long count_echoes(const char *address, int port, long count) {
    int *connections = calloc(count, sizeof(int));
    char line[LINE];
    long answered = 0;
    for (long index = 0; index < count; index++) {
        connections[index] = connect_to(address, port, SOCK_STREAM);
        dprintf(connections[index], "echo\n");
    }
    for (long index = 0; index < count; index++) dprintf(connections[index], "%ld\n", index + 1);
    for (long index = 0; index < count; index++)
        answered += atol(read_line(connections[index], line)) == index + 1;
    return answered;
}

/* Makes `count` requests one after another, and returns how many were answered. */
static long count_answers(const char *address, int port, long count) {
    char answer[LINE];
    long answered = 0;
    for (long index = 0; index < count; index++) {
        int connection = connect_to(address, port, SOCK_STREAM);
        dprintf(connection, "peer\n");
        answered += recv(connection, answer, LINE, MSG_WAITALL) > 0;
        close(connection);
    }
    return answered;
}

/* Sends one datagram, and returns the size of its echo, or -1 if that was damaged. */
static long echo_size(int endpoint, long size) {
    static uint64_t sent[WORDS], echoed[WORDS];
    fill_pattern(sent, 0);
    if (send(endpoint, sent, size, 0) < 0) err(1, "send");
    long length = recv(endpoint, echoed, CHUNK, 0);
    if (length < 0) err(1, "receive");
    return memcmp(sent, echoed, length) ? -1 : length;
}

int main(int count, char **arguments) {
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
    signal(SIGPIPE, SIG_IGN);
    checked = !getenv("PROBE_UNCHECKED");

    if (count == 3 && !strcmp(arguments[1], "serve")) serve(atoi(arguments[2]));
    if (count < 4) errx(2, "too few arguments");
    char *verb = arguments[1], *address = arguments[2], line[LINE];
    int port = atoi(arguments[3]);
    long size = count > 4 ? atol(arguments[4]) : 0;
    if (!strcmp(verb, "crowd")) return printf("%ld\n", count_echoes(address, port, size)) < 0;
    if (!strcmp(verb, "short")) return printf("%ld\n", count_answers(address, port, size)) < 0;
    if (!strcmp(verb, "datagram"))
        return printf("%ld\n", echo_size(connect_to(address, port, SOCK_DGRAM), size)) < 0;

    int connection = connect_to(address, port, SOCK_STREAM);
    if (!strcmp(verb, "peer")) {
        dprintf(connection, "peer\n");
        puts(read_line(connection, line));
    } else if (!strcmp(verb, "upload")) {
        printf("%ld\n", upload(connection, size));
    } else if (!strcmp(verb, "download")) {
        dprintf(connection, "send %ld\n", size);
        printf("%ld\n", receive_stream(connection));
    } else if (!strcmp(verb, "late")) {
        dprintf(connection, "late\n");
        if (receive_stream(connection)) errx(1, "the server did not half-close");
        send_stream(connection, size);
    } else if (!strcmp(verb, "send-and-exit")) {
        dprintf(connection, "receive\n");
        send_stream(connection, size);
    } else if (!strcmp(verb, "order") && count == 7) {
        dprintf(connection, "order %ld %s %s\n", size, arguments[5], arguments[6]);
        puts(read_line(connection, line));
    } else {
        errx(2, "unknown request: %s", verb);
    }
}
