/* The records of a reply log, which _transport/reply_log.py describes. A log is used again without being cleared, and
   is read while it is written. So a record counts only if it has the expected number, and its checksum holds. */
#include "module.h"
#include "digest.h"
#include <errno.h>
#include <stddef.h>
#include <sys/uio.h>

struct header {
    int64_t number, next, buffers, size, time;
    uint64_t checksum;
};
_Static_assert(sizeof(struct header) == RECORD_HEADER_BYTES, "Python leaves room for it");

static uint64_t checksum(const struct header *header, const char *content) {
    return digest_step(digest_bytes(header, offsetof(struct header, checksum)), digest_bytes(content, header->size));
}

struct cursor *cursor_in(PyObject *bytes) {
    if (PyByteArray_Check(bytes) && PyByteArray_GET_SIZE(bytes) == sizeof(struct cursor))
        return (struct cursor *)PyByteArray_AS_STRING(bytes);
    return (struct cursor *)PyErr_Format(PyExc_TypeError, "takes the bytes of a cursor");
}

int write_record(struct cursor *cursor, int64_t number, char *content, int64_t size, int64_t buffers, int64_t extra) {
    int64_t own = RECORD_HEADER_BYTES + size, written;
    struct header header = {number, cursor->at + own + extra, buffers, size, cursor->time = nanoseconds(), 0};
    header.checksum = checksum(&header, content);
    struct iovec parts[] = {{&header, sizeof header}, {content, (size_t)size}};
    do written = pwritev((int)cursor->descriptor, parts, 2, cursor->at);
    while (written < 0 && errno == EINTR);
    if (written != own) {
        if (written >= 0) errno = ENOSPC;
        PyErr_SetFromErrno(PyExc_OSError);
        return -1;
    }
    cursor->at = header.next;
    cursor->written += written;
    return 0;
}

/* write(cursor, number, content, count of buffers, bytes that those take) */
static PyObject *write_method(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    struct cursor *cursor;
    char *content;
    Py_ssize_t size;
    if (!check_argument_count(count, 5) || !(cursor = cursor_in(args[0]))) return NULL;
    if (PyBytes_AsStringAndSize(args[2], &content, &size)) return NULL;
    int64_t number = PyLong_AsLongLong(args[1]), buffers = PyLong_AsLongLong(args[3]);
    int64_t extra = PyLong_AsLongLong(args[4]);
    return PyErr_Occurred() || write_record(cursor, number, content, size, buffers, extra) ? NULL : Py_NewRef(Py_None);
}

/* read(cursor, number, log, types, values, decode) adds the values of the whole records to the list, from that number
   on. For a record that is more than a simple value, that is `decode(content, count of buffers)`. */
static PyObject *read_method(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    struct cursor *cursor;
    Py_buffer log;
    if (!check_argument_count(count, 6) || !(cursor = cursor_in(args[0]))) return NULL;
    int64_t number = PyLong_AsLongLong(args[1]);
    if (PyErr_Occurred() || PyObject_GetBuffer(args[2], &log, PyBUF_SIMPLE)) return NULL;
    int failed = 0;
    for (struct header header; !failed && cursor->at >= 0 && cursor->at <= log.len - RECORD_HEADER_BYTES; number++) {
        const char *content = (const char *)log.buf + cursor->at + sizeof header;
        memcpy(&header, content - sizeof header, sizeof header);
        if (header.number != number || header.size < 0 || header.size > log.len - RECORD_HEADER_BYTES - cursor->at ||
            header.checksum != checksum(&header, content))
            break;
        cursor->at = header.next;
        cursor->time = header.time;
        PyObject *value = header.buffers == ONLY_VALUE
                              ? simple_read(content, header.size, args[3], Py_None)
                              : PyObject_CallFunction(args[5], "y#L", content, header.size, (long long)header.buffers);
        failed = !value || PyList_Append(args[4], value);
        Py_XDECREF(value);
    }
    PyBuffer_Release(&log);
    return failed ? NULL : Py_NewRef(Py_None);
}

PyMethodDef records_methods[] = {FAST_METHOD(write), FAST_METHOD(read), {NULL, NULL, 0, NULL}};
