/* Shows whether a fork talks through a socket or pipe that it shares with its caller, before that does any harm.

   The inherited descriptor is replaced by one end of a socket pair, which has one byte waiting in it. A pool that
   polls its idle connection takes that for a broken one, and opens its own. Code that reads takes the byte, which is
   the evidence even if it swallows the error that follows. What is written is held back, since the answer to a request
   would be left for the caller to read. Once the call has ended, or has gone on for a while without reading, the bytes
   were no request, and are delivered.

   A thread does the watching, because the code that reads may block with the GIL held. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>
#include "connections.h"
#include "process.h"

#define HOLD_SECONDS 1.0
#define MAX_HELD_BYTES (256 << 20)
/* gVisor has no event for a read, so every substitute is also looked at this often. */
#define PERIOD_MS 100

struct chunk {
    struct chunk *next;
    size_t size;
    char bytes[];
};

struct connection {
    struct connection *next;
    /* The user's number; the inherited descriptor, or -1 once it is back; and the two ends of the pair. Holding the
       substitute's end keeps the waiting byte there when the user closes the descriptor. */
    int number, real, substitute, peer;
    ino_t inode, substitute_inode;
    bool is_read, is_socket, has_delivered;
    struct chunk *held, *last_held;
    size_t held_bytes;
    double written_at;
};

static struct connection *connections;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static int events = -1;
static bool holds_bytes;
static pid_t owner;
static pthread_t serving_thread;
static volatile uint64_t *shared_report;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static ino_t inode_of(int descriptor) {
    struct stat status;
    return fstat(descriptor, &status) ? 0 : status.st_ino;
}

static bool is_in_place(struct connection *one) { return inode_of(one->number) == one->substitute_inode; }

static int put_in_place(int source, int number) {
    return dup3(source, number, fcntl(number, F_GETFD) & FD_CLOEXEC ? O_CLOEXEC : 0);
}

static void close_copies(struct connection *one) {
    if (one->real >= 0) close(one->real);
    if (one->substitute >= 0) close(one->substitute);
    if (one->peer >= 0) close(one->peer);
    one->real = one->substitute = one->peer = -1;
}

static void put_back(struct connection *one) {
    if (is_in_place(one)) put_in_place(one->real, one->number);
    close_copies(one);
}

void isolate_end_as_shared(int descriptor, uint64_t inode) {
    shared_report[1] = inode;
    shared_report[0] = ISOLATE_SHARED + descriptor;
    pthread_kill(serving_thread, SIGABRT);
    sleep(1);
    kill(getpid(), SIGKILL);
}

static void inspect(struct connection *one) {
    static char buffer[256 << 10];
    struct pollfd waiting = {.fd = one->substitute, .events = POLLIN};
    if (one->is_read && poll(&waiting, 1, 0) == 0) isolate_end_as_shared(one->number, one->inode);
    ssize_t size;
    while (one->held_bytes < MAX_HELD_BYTES && (size = recv(one->peer, buffer, sizeof buffer, MSG_DONTWAIT)) > 0) {
        struct chunk *chunk = malloc(sizeof *chunk + size);
        if (!chunk) isolate_end_as_shared(one->number, one->inode);
        *chunk = (struct chunk){.size = size};
        memcpy(chunk->bytes, buffer, size);
        *(one->held ? &one->last_held->next : &one->held) = chunk;
        one->last_held = chunk;
        one->held_bytes += size;
        one->written_at = now();
        holds_bytes = true;
    }
}

static bool write_all(struct connection *one, const char *bytes, size_t size) {
    while (size) {
        ssize_t done = one->is_socket ? send(one->real, bytes, size, MSG_NOSIGNAL) : write(one->real, bytes, size);
        if (done < 0 && errno != EAGAIN && errno != EINTR) return errno == ECONNREFUSED; /* only a datagram is lost */
        if (done < 0) poll(&(struct pollfd){.fd = one->real, .events = POLLOUT}, 1, -1);
        if (done > 0) bytes += done, size -= done;
    }
    return true;
}

static void deliver(struct connection *one) {
    /* A library that drops its inherited connection may say goodbye first, which would end the caller's session. */
    bool goes_on = !one->is_socket || one->has_delivered || is_in_place(one);
    while (one->held) {
        struct chunk *chunk = one->held;
        if (goes_on && !(goes_on = write_all(one, chunk->bytes, chunk->size))) shutdown(one->peer, SHUT_RD);
        one->held = chunk->next;
        free(chunk);
    }
    one->held_bytes = 0;
    one->has_delivered = true;
}

static void check(bool is_thorough, bool call_has_ended) {
    struct epoll_event ready[32];
    for (int count = 32; count == 32;) {
        count = epoll_wait(events, ready, 32, 0);
        for (int i = 0; i < count; i++)
            if (((struct connection *)ready[i].data.ptr)->real >= 0) inspect(ready[i].data.ptr);
    }
    /* A request goes into one pipe and its answer comes from another, so all are inspected before any is delivered. */
    for (struct connection *one = connections; one && (is_thorough || holds_bytes); one = one->next)
        if (one->real >= 0) inspect(one);
    if (!holds_bytes) return;
    holds_bytes = false;
    for (struct connection *one = connections; one; one = one->next) {
        bool only_writes = one->has_delivered && !one->is_read;
        bool is_due = call_has_ended || only_writes || one->held_bytes >= MAX_HELD_BYTES;
        if (one->held && (is_due || now() - one->written_at > HOLD_SECONDS)) deliver(one);
        /* The pair stays open, since a child of this process may have the substitute. */
        if (call_has_ended && one->has_delivered && !one->is_read && is_in_place(one))
            put_in_place(one->real, one->number);
        holds_bytes |= one->held != NULL;
    }
}

void isolate_check_connections(int is_thorough) {
    pthread_mutex_lock(&mutex);
    check(is_thorough, true);
    pthread_mutex_unlock(&mutex);
}

/* It takes the events only under the mutex, or a reply could slip out between an event and its inspection. */
static void *watch(void *unused) {
    (void)unused;
    for (;;) {
        bool has_event = poll(&(struct pollfd){.fd = events, .events = POLLIN}, 1, PERIOD_MS) > 0;
        pthread_mutex_lock(&mutex);
        check(!has_event, false);
        pthread_mutex_unlock(&mutex);
    }
    return NULL;
}

int isolate_watch_connections(uintptr_t report) {
    shared_report = (volatile uint64_t *)report;
    serving_thread = pthread_self();
    return connections ? isolate_start_own_thread(watch) : 0;
}

static int moved_up(int descriptor, int lowest) {
    if (descriptor < 0) return descriptor;
    int moved = fcntl(descriptor, F_DUPFD_CLOEXEC, lowest), error = errno;
    close(descriptor);
    errno = error;
    return moved;
}

static int substitute(struct connection *one, int lowest) {
    int pair[2], type = SOCK_STREAM;
    one->is_socket = !getsockopt(one->number, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){sizeof type});
    if (events < 0 && (events = moved_up(epoll_create1(EPOLL_CLOEXEC), lowest)) < 0) return -1;
    if (socketpair(AF_UNIX, type == SOCK_STREAM ? type : SOCK_SEQPACKET, 0, pair)) return -1;
    one->substitute = moved_up(pair[0], lowest);
    one->peer = moved_up(pair[1], lowest);
    one->real = fcntl(one->number, F_DUPFD_CLOEXEC, lowest);
    if (one->substitute < 0 || one->peer < 0 || one->real < 0) return -1;
    one->inode = inode_of(one->real);
    one->substitute_inode = inode_of(one->substitute);
    fcntl(one->substitute, F_SETFL, fcntl(one->real, F_GETFL) & O_NONBLOCK);
    /* A blocking read then waits for more than the one byte, so the code never goes on with it. */
    setsockopt(one->substitute, SOL_SOCKET, SO_RCVLOWAT, &(int){INT_MAX}, sizeof(int));
    if (one->is_read && write(one->peer, "\xff", 1) != 1) return -1;
    struct epoll_event event = {.events = EPOLLIN | EPOLLOUT | EPOLLET, .data.ptr = one};
    return epoll_ctl(events, EPOLL_CTL_ADD, one->peer, &event) ? -1 : put_in_place(one->substitute, one->number);
}

int isolate_guard_connection(int descriptor, int is_read, int lowest) {
    struct connection *one = malloc(sizeof *one);
    if (!one) return -ENOMEM;
    *one = (struct connection){connections, descriptor, .real = -1, .substitute = -1, .peer = -1, .is_read = is_read};
    if (substitute(one, lowest) < 0) {
        int error = errno;
        close_copies(one);
        free(one);
        return -error;
    }
    connections = one;
    owner = getpid();
    return 0;
}

void isolate_release_connection(int descriptor) {
    struct connection *one = connections;
    while (one && (one->number != descriptor || one->real < 0)) one = one->next;
    if (!one) return;
    bool has_thread = getpid() == owner; /* A child of the sandbox has none, and may have the mutex locked. */
    if (has_thread) pthread_mutex_lock(&mutex);
    if (has_thread && one->real >= 0) {
        inspect(one);
        deliver(one);
    }
    if (one->real >= 0) put_back(one);
    if (has_thread) pthread_mutex_unlock(&mutex);
}

void isolate_reset_connections(void) {
    while (connections) {
        struct connection *one = connections;
        connections = one->next;
        if (one->real >= 0) put_back(one);
        free(one);
    }
    if (events >= 0) close(events);
    events = -1;
    holds_bytes = false;
    mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

int isolate_add_to_epoll(int epoll, int descriptor, uint32_t wanted, uint64_t data) {
    struct epoll_event event = {.events = wanted, .data.u64 = data};
    return epoll_ctl(epoll, EPOLL_CTL_ADD, descriptor, &event) ? -errno : 0;
}
