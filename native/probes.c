/* Tells which parts of a dataset have changed. Objects are compared by identity: `==` would run user code, and takes
   1 for True. A probe is a list [kind, live, keys, values, owner]; data/state/nodes.py builds them. */
#include "private/module.h"
#include "private/digest.h"

enum kind { DICT, KEYS, ATTRIBUTES, LIST, REGION, POLL };
enum field { KIND, LIVE, NAMES, VALUES, OWNER, FIELDS };

/* Stands in `values` for a name that is not bound. */
#define UNBOUND Py_NotImplemented

static int dict_differs(PyObject *live, PyObject *keys, PyObject *values) {
    if (PyDict_GET_SIZE(live) != PyTuple_GET_SIZE(keys)) return 1;
    PyObject *key, *value;
    for (Py_ssize_t cursor = 0, at = 0; PyDict_Next(live, &cursor, &key, &value); at++)
        if (key != PyTuple_GET_ITEM(keys, at) || value != PyTuple_GET_ITEM(values, at)) return 1;
    return 0;
}

static int list_differs(PyObject *live, PyObject *values) {
    size_t size = (size_t)PyTuple_GET_SIZE(values);
    if ((size_t)PyList_GET_SIZE(live) != size) return 1;
    return size && memcmp(PySequence_Fast_ITEMS(live), PySequence_Fast_ITEMS(values), size * sizeof live);
}

static int names_differ(PyObject *live, PyObject *keys, PyObject *values, int attributes) {
    for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(keys); at++) {
        PyObject *key = PyTuple_GET_ITEM(keys, at);
        PyObject *found = attributes ? PyObject_GenericGetAttr(live, key) : PyDict_GetItemWithError(live, key);
        int same = (found ? found : UNBOUND) == PyTuple_GET_ITEM(values, at);
        if (!found) PyErr_Clear();
        else if (attributes) Py_DECREF(found);
        if (!same) return 1;
    }
    return 0;
}

static int differs(PyObject *const *probe) {
    PyObject *live = probe[LIVE], *keys = probe[NAMES], *values = probe[VALUES];
    long kind = PyLong_AsLong(probe[KIND]);
    int result;
    switch (kind) {
    case DICT:
    case LIST:
        Py_BEGIN_CRITICAL_SECTION(live);
        result = kind == DICT ? dict_differs(live, keys, values) : list_differs(live, values);
        Py_END_CRITICAL_SECTION();
        return result;
    case KEYS:
    case ATTRIBUTES:
        return names_differ(live, keys, values, kind == ATTRIBUTES);
    case REGION:
        return memcmp(PyLong_AsVoidPtr(live), PyBytes_AS_STRING(values), (size_t)PyBytes_GET_SIZE(values)) != 0;
    default: {
        PyObject *now = PyObject_CallNoArgs(live);
        result = now ? PyObject_RichCompareBool(now, probe[VALUES], Py_NE) : -1;
        Py_XDECREF(now);
        return result;
    }
    }
}

/* changed(probes) -> the owners of the probes that differ, or None */
static PyObject *changed_method(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (!takes(count, 1)) return NULL;
    if (!PyTuple_Check(args[0])) return PyErr_Format(PyExc_TypeError, "takes a tuple of probes");
    PyObject *owners = NULL;
    for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(args[0]); at++) {
        PyObject *probe = PyTuple_GET_ITEM(args[0], at);
        int result = -1;
        if (PyList_Check(probe) && PyList_GET_SIZE(probe) == FIELDS) result = differs(PySequence_Fast_ITEMS(probe));
        else PyErr_Format(PyExc_TypeError, "a probe is a list of %d fields", FIELDS);
        if (result == 0) continue;
        if (result > 0 && !owners) owners = PyList_New(0);
        if (result < 0 || !owners || PyList_Append(owners, PyList_GET_ITEM(probe, OWNER))) {
            Py_XDECREF(owners);
            return NULL;
        }
    }
    return owners ? owners : Py_NewRef(Py_None);
}

/* identities(list or dict) -> a checksum of which objects it holds. It touches none of them, so a forked process
   keeps sharing their pages. */
static PyObject *identities_method(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (!takes(count, 1)) return NULL;
    PyObject *live = args[0], *key, *value;
    if (!PyList_Check(live) && !PyDict_Check(live)) return PyErr_Format(PyExc_TypeError, "takes a list or a dict");
    uint64_t state = 0;
    Py_BEGIN_CRITICAL_SECTION(live);
    if (PyList_Check(live)) state = digest_bytes(PySequence_Fast_ITEMS(live), (size_t)PyList_GET_SIZE(live) * sizeof live);
    else
        for (Py_ssize_t cursor = 0; PyDict_Next(live, &cursor, &key, &value);)
            state = digest_step(digest_step(state, (uintptr_t)key), (uintptr_t)value);
    Py_END_CRITICAL_SECTION();
    return PyLong_FromUnsignedLongLong(state);
}

/* digest(contiguous buffer) -> a checksum of its bytes */
static PyObject *digest_method(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    Py_buffer buffer;
    if (!takes(count, 1) || PyObject_GetBuffer(args[0], &buffer, PyBUF_ANY_CONTIGUOUS)) return NULL;
    uint64_t state = digest_bytes(buffer.buf, (size_t)buffer.len);
    PyBuffer_Release(&buffer);
    return PyLong_FromUnsignedLongLong(state);
}

static PyMethodDef methods[] = {FAST_METHOD(changed), FAST_METHOD(identities), FAST_METHOD(digest), {NULL, NULL, 0, NULL}};

DECLARE_MODULE(_probes, methods)
