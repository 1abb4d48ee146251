/* What the parts of isolate._speedups share. */
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#ifndef Py_BEGIN_CRITICAL_SECTION
#define Py_BEGIN_CRITICAL_SECTION(object) {
#define Py_END_CRITICAL_SECTION() }
#endif

/* The largest message that simple.c writes, and the size from which a buffer travels in shared memory. */
#define MAX_INLINE_BYTES (48 << 10)

#define FAST_METHOD(name) {#name, (PyCFunction)(void (*)(void))name##_method, METH_FASTCALL, NULL}

extern PyMethodDef checksums_methods[], constructors_methods[], packets_methods[], probes_methods[], simple_methods[];
extern PyTypeObject probes_unbound;

static inline int check_argument_count(Py_ssize_t given, Py_ssize_t wanted) {
    if (given != wanted) PyErr_Format(PyExc_TypeError, "takes %zd arguments, got %zd", wanted, given);
    return given == wanted;
}
