/* Stacks small arrays. NumPy and the checks before it take three times as long as the copy does. */
#include "module.h"

/* Returns 1 if the row is dense and as one of the target's, 0 if not, and -1 with an exception set. */
static int copy_row(PyObject *row, PyObject *name, PyObject *dtype, const Py_buffer *target, Py_ssize_t at) {
    PyObject *own = PyObject_GetAttr(row, name);
    Py_XDECREF(own); /* Only its address is used. */
    Py_buffer view;
    if (own != dtype) return own ? 0 : -1;
    if (PyObject_GetBuffer(row, &view, PyBUF_STRIDES)) return -1;
    int fits = view.ndim == target->ndim - 1 && PyBuffer_IsContiguous(&view, 'C') &&
               !memcmp(view.shape, target->shape + 1, (size_t)view.ndim * sizeof *view.shape);
    if (fits) memcpy((char *)target->buf + at * view.len, view.buf, (size_t)view.len);
    PyBuffer_Release(&view);
    return fits;
}

/* stack(a tuple of rows, a dense array of two axes or more) -> whether all were like its rows, and have filled it */
static PyObject *stack_method(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    Py_buffer target;
    if (!check_argument_count(count, 2) || PyObject_GetBuffer(args[1], &target, PyBUF_CONTIG)) return NULL;
    PyObject *name = PyUnicode_InternFromString("dtype"), *dtype = name ? PyObject_GetAttr(args[1], name) : NULL;
    int fits = !dtype ? -1 : PyTuple_Check(args[0]) && target.ndim > 1 && target.shape[0] == PyTuple_GET_SIZE(args[0]);
    for (Py_ssize_t at = 0; fits > 0 && at < target.shape[0]; at++) {
        PyObject *row = PyTuple_GET_ITEM(args[0], at);
        fits = Py_TYPE(row) == Py_TYPE(args[1]) ? copy_row(row, name, dtype, &target, at) : 0;
    }
    Py_XDECREF(name);
    Py_XDECREF(dtype);
    PyBuffer_Release(&target);
    return fits < 0 ? NULL : PyBool_FromLong(fits);
}

PyMethodDef rows_methods[] = {FAST_METHOD(stack), {NULL, NULL, 0, NULL}};
