/* fflush(NULL) takes the lock of every stream, even of stdin, which a thread in input() holds until someone types. So
   glibc's list of streams is walked here. Other C libraries hide their lists. */
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <stdio_ext.h>
#include <sys/ioctl.h>
#include <unistd.h>
#include "buffers.h"

/* What a socket or a terminal is trusted to take once it says that it is writable. */
#define SMALL_WRITE 32768

int isolate_has_room(int descriptor, size_t size) {
    if (lseek(descriptor, 0, SEEK_CUR) >= 0) return 1; /* A file has no reader to wait for. */
    struct pollfd target = {.fd = descriptor, .events = POLLOUT};
    if (poll(&target, 1, 0) != 1 || target.revents != POLLOUT) return 0;
    int capacity = fcntl(descriptor, F_GETPIPE_SZ), queued;
    if (capacity < 0) return size <= SMALL_WRITE;
    /* A writable pipe has one free page. How many more it has is known only when it is empty. */
    return size <= PIPE_BUF || (size <= (size_t)capacity && ioctl(descriptor, FIONREAD, &queued) == 0 && !queued);
}

#ifdef __GLIBC__
extern FILE *_IO_list_all;
void _IO_list_lock(void);
void _IO_list_unlock(void);

void isolate_flush_stdio(int may_wait) {
    _IO_list_lock(); /* fork() takes this lock too, so it is no new wait. */
    for (FILE *stream = _IO_list_all; stream; stream = stream->_chain) {
        if (ftrylockfile(stream)) continue;
        size_t size = __fpending(stream);
        if (size && (may_wait || stream->_fileno < 0 || isolate_has_room(stream->_fileno, size)))
            fflush_unlocked(stream);
        funlockfile(stream);
    }
    _IO_list_unlock();
}

void isolate_drop_stdio(void) {
    for (FILE *stream = _IO_list_all; stream; stream = stream->_chain)
        if (__fpending(stream)) __fpurge(stream);
}
#else
void isolate_flush_stdio(int may_wait) {
    (void)may_wait;
    fflush(NULL);
}

void isolate_drop_stdio(void) {}
#endif

void isolate_unbuffer_stdout(void) { setvbuf(stdout, NULL, _IONBF, 0); }
