/* Packets on a SOCK_SEQPACKET socket. The kernel delivers each whole or not at all, so a sender that dies leaves no
   half message behind. A checksum tells our packets from bytes that stray code writes to the descriptor. */
#include "module.h"
#include "digest.h"
#include <errno.h>
#include <sched.h>
#include <sys/socket.h>
#include <unistd.h>

#define MAX_DESCRIPTORS 64
#define POLL_NS 200000
#define SHORT_WAIT_NS 250000
#define TIME_SLICE_NS 1000000

struct header {
    uint64_t checksum, kind;
};

union control {
    struct cmsghdr alignment;
    char bytes[CMSG_SPACE(MAX_DESCRIPTORS * sizeof(int))];
};

static uint64_t checksum(uint64_t kind, const void *payload, size_t size) {
    return digest_step(digest_bytes(payload, size), kind);
}

/* Returns `later` if the socket's timeout ran out or a signal came, and raises otherwise. */
static PyObject *failed(PyObject *later) {
    if (errno == EAGAIN || errno == EINTR) return PyErr_CheckSignals() ? NULL : Py_NewRef(later);
    if (errno == EPIPE || errno == ECONNRESET) return PyErr_Format(PyExc_EOFError, "the other end has gone");
    return PyErr_SetFromErrno(PyExc_OSError);
}

PyObject *send_packet(int socket, long kind, char *payload, size_t size, PyObject *attached) {
    struct header header = {.kind = (uint64_t)kind};
    struct iovec parts[] = {{&header, sizeof header}, {payload, size}};
    header.checksum = checksum(header.kind, parts[1].iov_base, parts[1].iov_len);
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};
    union control control;
    size_t descriptors = attached ? (size_t)PyTuple_GET_SIZE(attached) : 0;
    if (descriptors) {
        memset(&control, 0, sizeof control);
        message.msg_control = &control;
        message.msg_controllen = CMSG_SPACE(descriptors * sizeof(int));
        struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
        rights->cmsg_level = SOL_SOCKET;
        rights->cmsg_type = SCM_RIGHTS;
        rights->cmsg_len = CMSG_LEN(descriptors * sizeof(int));
        for (size_t at = 0; at < descriptors; at++)
            ((int *)CMSG_DATA(rights))[at] = (int)PyLong_AsLong(PyTuple_GET_ITEM(attached, at));
    }
    if (PyErr_Occurred()) return NULL;
    ssize_t sent;
    Py_BEGIN_ALLOW_THREADS
    sent = sendmsg(socket, &message, MSG_NOSIGNAL);
    Py_END_ALLOW_THREADS
    return sent < 0 ? failed(Py_False) : Py_NewRef(Py_True);
}

/* send(socket, kind, payload, descriptors) -> whether it was sent */
static PyObject *send_method(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (!check_argument_count(count, 4)) return NULL;
    if (!PyBytes_Check(args[2]) || !PyTuple_Check(args[3]) || PyTuple_GET_SIZE(args[3]) > MAX_DESCRIPTORS)
        return PyErr_Format(PyExc_TypeError, "takes bytes and a tuple of at most %d descriptors", MAX_DESCRIPTORS);
    return send_packet((int)PyLong_AsLong(args[0]), PyLong_AsLong(args[1]), PyBytes_AS_STRING(args[2]),
                       (size_t)PyBytes_GET_SIZE(args[2]), args[3]);
}

/* Waking an idle core can take longer than a quick call does, above all in a virtual machine. So after a short wait,
   the next one starts by polling. It yields in between, since on a busy machine the peer may need this very core.
   A yield to unrelated work costs a whole time slice, so after one of those there is no polling for a while. */
static ssize_t receive_soon(int socket, struct msghdr *message) {
    static __thread int64_t last_wait = INT64_MAX, no_polling_until;
    int64_t start = nanoseconds(), now = start;
    ssize_t size = -1;
    errno = EAGAIN;
    if (last_wait < SHORT_WAIT_NS && start > no_polling_until) {
        while ((size = recvmsg(socket, message, MSG_CMSG_CLOEXEC | MSG_DONTWAIT)) < 0 && errno == EAGAIN &&
               now - start < POLL_NS) {
            sched_yield();
            now = nanoseconds();
        }
        int64_t lost = now - start;
        if (lost > TIME_SLICE_NS) no_polling_until = now + (lost < 10 * TIME_SLICE_NS ? lost : 10 * TIME_SLICE_NS) * 10;
    }
    if (size < 0 && errno == EAGAIN) size = recvmsg(socket, message, MSG_CMSG_CLOEXEC);
    last_wait = nanoseconds() - start;
    return size;
}

PyObject *receive_packet(int socket, PyObject *scratch) {
    if (!PyByteArray_Check(scratch)) return PyErr_Format(PyExc_TypeError, "takes a bytearray");
    struct header header;
    char *payload = PyByteArray_AS_STRING(scratch);
    struct iovec parts[] = {{&header, sizeof header}, {payload, (size_t)PyByteArray_GET_SIZE(scratch)}};
    union control control;
    struct msghdr message = {
        .msg_iov = parts, .msg_iovlen = 2, .msg_control = &control, .msg_controllen = sizeof control,
    };
    ssize_t size;
    Py_BEGIN_ALLOW_THREADS
    size = receive_soon(socket, &message);
    /* A peer that died with unread packets shows as a reset, ahead of the packets that it had sent. */
    if (size < 0 && errno == ECONNRESET) size = recvmsg(socket, &message, MSG_CMSG_CLOEXEC);
    Py_END_ALLOW_THREADS
    if (size < 0) return failed(Py_None);
    if (size == 0) return PyErr_Format(PyExc_EOFError, "the other end has gone");

    size -= (ssize_t)sizeof header;
    int ours = size >= 0 && !(message.msg_flags & MSG_TRUNC) &&
               header.checksum == checksum(header.kind, payload, (size_t)size);
    long kind = !ours ? 0 : message.msg_flags & MSG_CTRUNC ? -1 : (long)header.kind;
    struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
    Py_ssize_t received = 0;
    if (rights && rights->cmsg_type == SCM_RIGHTS)
        received = (Py_ssize_t)((rights->cmsg_len - CMSG_LEN(0)) / sizeof(int));
    PyObject *descriptors = PyTuple_New(received);
    for (Py_ssize_t at = 0; descriptors && at < received; at++) {
        PyObject *number = PyLong_FromLong(((int *)CMSG_DATA(rights))[at]);
        if (number) PyTuple_SET_ITEM(descriptors, at, number);
        else Py_CLEAR(descriptors);
    }
    return Py_BuildValue("ly#N", kind, payload, ours ? (Py_ssize_t)size : 0, descriptors);
}

/* receive(socket, scratch) -> (kind, payload, descriptors), or None if nothing came in time.
   The kind is 0 for a packet that is not ours, and -1 if this process had no room for its descriptors. */
static PyObject *receive_method(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (!check_argument_count(count, 2)) return NULL;
    int socket = (int)PyLong_AsLong(args[0]);
    return PyErr_Occurred() ? NULL : receive_packet(socket, args[1]);
}

PyMethodDef packets_methods[] = {FAST_METHOD(send), FAST_METHOD(receive), {NULL, NULL, 0, NULL}};
