/* A sandbox's output goes through pipes into files. The thread in between needs neither the GIL nor malloc, so a writer
   never waits for long. splice() takes bytes from the pipe only once they are in the file, so whenever the process
   dies, each byte is in one of the two. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdint.h>
#include <sys/ioctl.h>
#include <unistd.h>
#include "process.h"
#include "relay.h"

static struct {
    pid_t process; /* Its forks write to the same pipes, and have no thread. */
    int pipes[2], files[2];
    int64_t size;
    pthread_mutex_t mutex;
} relay;
static _Atomic int64_t events;

static void move(int pipe, int file) {
    static char chunk[65536];
    int size;
    if (ioctl(pipe, FIONREAD, &size)) return;
    for (ssize_t moved; size > 0; size -= moved) {
        ssize_t written = moved = splice(pipe, NULL, file, NULL, size, SPLICE_F_NONBLOCK);
        if (moved <= 0) {
            /* The call is refused, or the file is full. What does not fit is dropped, or the writer would hang. */
            if ((moved = read(pipe, chunk, sizeof chunk)) <= 0) return;
            written = write(file, chunk, moved);
        }
        if (written > 0) relay.size += written;
    }
}

static int64_t move_what_is_ready(struct pollfd *pipes, int timeout) {
    poll(pipes, 2, timeout);
    pthread_mutex_lock(&relay.mutex);
    for (int i = 0; i < 2; i++) {
        if (pipes[i].revents & POLLIN) move(relay.pipes[i], relay.files[i]);
        else if (pipes[i].revents) pipes[i].fd = -1; /* It has been closed. */
    }
    int64_t size = relay.size;
    pthread_mutex_unlock(&relay.mutex);
    return size;
}

static void *keep_moving(void *unused) {
    struct pollfd pipes[] = {{relay.pipes[0], POLLIN, 0}, {relay.pipes[1], POLLIN, 0}};
    for (;;) move_what_is_ready(pipes, -1);
    return unused;
}

int isolate_start_relay(int first_pipe, int first_file, int second_pipe, int second_file) {
    relay = (typeof(relay)){0, {first_pipe, second_pipe}, {first_file, second_file}, 0, PTHREAD_MUTEX_INITIALIZER};
    events = 0;
    int error = isolate_start_own_thread(keep_moving);
    if (!error) relay.process = getpid();
    return error;
}

int64_t isolate_relay_now(void) {
    static int64_t unknown;
    if (relay.process != getpid()) return --unknown;
    struct pollfd pipes[] = {{relay.pipes[0], POLLIN, 0}, {relay.pipes[1], POLLIN, 0}};
    return move_what_is_ready(pipes, 0);
}

void isolate_count_event(void) { events++; }

int64_t isolate_output_mark(void) {
    int64_t printed = isolate_relay_now();
    return printed < 0 ? printed : printed + events;
}
