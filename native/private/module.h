/* Declares a CPython module inside the helper's shared object.

   A call through cffi drops the GIL and cannot take Python objects, so what runs on every sample is written against
   Python's own API. _native.py loads these modules from the helper's file. */
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#ifdef Py_mod_gil
#define NO_GIL_SLOT {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#else
#define NO_GIL_SLOT
#endif

#ifndef Py_BEGIN_CRITICAL_SECTION
#define Py_BEGIN_CRITICAL_SECTION(object) {
#define Py_END_CRITICAL_SECTION() }
#endif

#define FAST_METHOD(name) {#name, (PyCFunction)(void (*)(void))name##_method, METH_FASTCALL, NULL}

#define DECLARE_MODULE(name, methods)                                                                                \
    static PyModuleDef_Slot slots[] = {NO_GIL_SLOT{0, NULL}};                                                        \
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = #name, .m_methods = methods, .m_slots = slots}; \
    PyMODINIT_FUNC PyInit_##name(void) { return PyModuleDef_Init(&definition); }

static inline int takes(Py_ssize_t given, Py_ssize_t wanted) {
    if (given != wanted) PyErr_Format(PyExc_TypeError, "takes %zd arguments, got %zd", wanted, given);
    return given == wanted;
}
