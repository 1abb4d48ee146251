/* What the parts of isolate._speedups share. */
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>

#ifndef Py_BEGIN_CRITICAL_SECTION
#define Py_BEGIN_CRITICAL_SECTION(object) {
#define Py_END_CRITICAL_SECTION() }
#endif

/* The largest message that simple.c writes, and the size from which a buffer travels in shared memory. */
#define MAX_INLINE_BYTES (48 << 10)
/* The most such buffers in one message. */
#define MAX_BUFFERS 32

#define FAST_METHOD(name) {#name, (PyCFunction)(void (*)(void))name##_method, METH_FASTCALL, NULL}

extern PyMethodDef checksums_methods[], constructors_methods[], packets_methods[], probes_methods[], simple_methods[];
extern PyTypeObject probes_unbound;

/* These are the functions of the same names in Python. */
PyObject *simple_pack(PyObject *value, PyObject *types, bool with_arrays, PyObject *scratch, PyObject *buffers);
PyObject *simple_unpack(PyObject *body, PyObject *types, PyObject *buffers);

static inline int check_argument_count(Py_ssize_t given, Py_ssize_t wanted) {
    if (given != wanted) PyErr_Format(PyExc_TypeError, "takes %zd arguments, got %zd", wanted, given);
    return given == wanted;
}
