/* Tells Python of new classes, and of the calls of their constructors, in a way that a program cannot see.

   A wrapper written in Python would show in the class's __dict__, where numba's jitclass, dill and inspect read it, and
   in the stack, where pydantic and warnings count frames. */
#include "module.h"

/* CPython's one function for all classes whose __init__ is written in Python. */
static initproc python_init;
static PyObject *before_init;

/* before_init(instance, args, kwargs) returns None, or a function that is told whether __init__ has returned. */
static int watched_init(PyObject *self, PyObject *args, PyObject *kwargs) {
    PyObject *finish = PyObject_CallFunctionObjArgs(before_init, self, args, kwargs ? kwargs : Py_None, NULL);
    if (!finish) return -1;
    int status = python_init(self, args, kwargs);
    if (finish != Py_None) {
        PyObject *kind, *error, *traceback;
        PyErr_Fetch(&kind, &error, &traceback);
        PyObject *result = PyObject_CallOneArg(finish, status ? Py_False : Py_True);
        if (status) PyErr_Restore(kind, error, traceback);
        else if (!result) status = -1;
        Py_XDECREF(result);
    }
    Py_DECREF(finish);
    return status;
}

/* watch(class, before_init), for a class whose __init__ is a Python function. None for before_init ends the watch, and
   so does assigning __init__. All classes share the first before_init. */
static PyObject *watch_method(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (!check_argument_count(count, 2)) return NULL;
    if (!PyType_Check(args[0])) return PyErr_Format(PyExc_TypeError, "only a class has a constructor");
    PyTypeObject *type = (PyTypeObject *)args[0];
    if (args[1] == Py_None) {
        if (type->tp_init == watched_init) type->tp_init = python_init;
    } else if (PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE)) {
        if (!before_init) before_init = Py_NewRef(args[1]), python_init = type->tp_init;
        if (type->tp_init == python_init) type->tp_init = watched_init;
    }
    Py_RETURN_NONE;
}

static PyObject *build_class(PyObject *pair, PyObject *const *args, Py_ssize_t count, PyObject *names) {
    PyObject *made = PyObject_Vectorcall(PyTuple_GET_ITEM(pair, 0), args, count, names);
    PyObject *result = made ? PyObject_CallOneArg(PyTuple_GET_ITEM(pair, 1), made) : NULL;
    if (!result) Py_CLEAR(made);
    Py_XDECREF(result);
    return made;
}

/* builder(__build_class__, on_class) returns a __build_class__ that passes each new class to on_class. */
static PyObject *builder_method(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    static PyMethodDef method = {
        "__build_class__", (PyCFunction)(void (*)(void))build_class, METH_FASTCALL | METH_KEYWORDS, NULL};
    PyObject *pair = check_argument_count(count, 2) ? PyTuple_Pack(2, args[0], args[1]) : NULL;
    PyObject *function = pair ? PyCFunction_New(&method, pair) : NULL;
    Py_XDECREF(pair);
    return function;
}

PyMethodDef constructors_methods[] = {FAST_METHOD(watch), FAST_METHOD(builder), {NULL, NULL, 0, NULL}};
