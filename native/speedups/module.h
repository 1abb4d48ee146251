/* What the parts of isolate._speedups share. */
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <time.h>

#ifndef Py_BEGIN_CRITICAL_SECTION
#define Py_BEGIN_CRITICAL_SECTION(object) {
#define Py_END_CRITICAL_SECTION() }
#endif

/* The largest message that simple.c writes, and the size from which a buffer travels in shared memory. */
#define MAX_INLINE_BYTES (48 << 10)
/* The most such buffers in one message. */
#define MAX_BUFFERS 32
#define RECORD_HEADER_BYTES 48

#define FAST_METHOD(name) {#name, (PyCFunction)(void (*)(void))name##_method, METH_FASTCALL, NULL}

extern PyMethodDef checksums_methods[], constructors_methods[], packets_methods[], probes_methods[];
extern PyMethodDef calls_methods[], records_methods[], rows_methods[], series_methods[], simple_methods[];
extern PyMethodDef module_locks_methods[];
extern PyTypeObject probes_unbound;

/* Where a process is in a reply log. _transport/reply_log.py holds it in a bytearray, and names its fields. */
struct cursor {
    int64_t descriptor, at, end, written, time;
};
/* In place of a record's count of buffers: its content is a simple value, and no reply. */
#define ONLY_VALUE (-1)

/* Each returns -1 or NULL with an exception set. */
struct cursor *cursor_in(PyObject *bytes);
int write_record(struct cursor *cursor, int64_t number, char *content, int64_t size, int64_t buffers, int64_t extra);
int probes_differ(PyObject *probes);
/* As packets.send and packets.receive. `attached` is a tuple of descriptors, or NULL. */
PyObject *send_packet(int socket, long kind, char *payload, size_t size, PyObject *attached);
PyObject *receive_packet(int socket, PyObject *scratch);
/* As simple.pack, but it leaves the message in the scratch memory, and returns its size or 0. */
Py_ssize_t simple_write(PyObject *value, PyObject *types, bool with_arrays, PyObject *scratch, PyObject *buffers);
PyObject *simple_read(const char *bytes, Py_ssize_t size, PyObject *types, PyObject *buffers);

static inline int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static inline int check_argument_count(Py_ssize_t given, Py_ssize_t wanted) {
    if (given != wanted) PyErr_Format(PyExc_TypeError, "takes %zd arguments, got %zd", wanted, given);
    return given == wanted;
}
