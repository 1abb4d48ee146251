/* Tells which parts of a dataset have changed. Objects are compared by identity: `==` would run user code, and takes
   1 for True. A probe is a list [kind, live, keys, values, owner], which _state/nodes.py builds and later changes in
   place. By its kind, a probe is unchanged while:

     DICT        the dict `live` has exactly the tuples `keys` and `values`, in order
     KEYS        the dict `live` has the tuple `values` under the tuple `keys`
     ATTRIBUTES  the object `live` has the tuple `values` as the attributes that the tuple `keys` names
     LIST        the list `live` has exactly the tuple `values`
     REGION      the memory at the address `live`, which the caller keeps mapped, has the bytes `values`
     POLL        `live()` equals `values`
     SIZE        the built-in container `live` has `values` entries

   `follow` takes two kinds of change into the probe instead of reporting them, for _state/rng_checkpoint.py: a new
   value for the only key of a KEYS probe, and the bytes from `keys[0]` to `keys[1]` of a REGION with a bytearray. */
#include "module.h"

enum kind { DICT, KEYS, ATTRIBUTES, LIST, REGION, POLL, SIZE };
enum field { KIND, LIVE, NAMES, VALUES, OWNER, FIELDS };

/* Stands in `values` for a name that is not bound. */
PyTypeObject probes_unbound = {PyVarObject_HEAD_INIT(NULL, 0).tp_name = "isolate._speedups.Unbound"};
#define UNBOUND ((PyObject *)&probes_unbound)

/* Each comparison below returns 1 for a difference, 0 for none, and -1 with an exception set. */

static int dict_differs(PyObject *live, PyObject *keys, PyObject *values) {
    if (PyDict_GET_SIZE(live) != PyTuple_GET_SIZE(keys)) return 1;
    PyObject *key, *value;
    for (Py_ssize_t cursor = 0, at = 0; at < PyTuple_GET_SIZE(keys) && PyDict_Next(live, &cursor, &key, &value); at++)
        if (key != PyTuple_GET_ITEM(keys, at) || value != PyTuple_GET_ITEM(values, at)) return 1;
    return 0;
}

static int list_differs(PyObject *live, PyObject *values) {
    size_t size = (size_t)PyTuple_GET_SIZE(values);
    if ((size_t)PyList_GET_SIZE(live) != size) return 1;
    return size && memcmp(PySequence_Fast_ITEMS(live), PySequence_Fast_ITEMS(values), size * sizeof live);
}

/* A lookup that raises an Exception counts as an unbound name. KeyboardInterrupt and SystemExit are passed on. */
static int names_differ(PyObject *live, PyObject *keys, PyObject *values, int attributes) {
    for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(keys); at++) {
        PyObject *key = PyTuple_GET_ITEM(keys, at);
        /* The dict's value is borrowed, which is safe because only its address is used. */
        PyObject *found = attributes ? PyObject_GenericGetAttr(live, key) : PyDict_GetItemWithError(live, key);
        int same = (found ? found : UNBOUND) == PyTuple_GET_ITEM(values, at);
        if (!found && PyErr_Occurred()) {
            if (!PyErr_ExceptionMatches(PyExc_Exception)) return -1;
            PyErr_Clear();
        }
        if (attributes) Py_XDECREF(found);
        if (!same) return 1;
    }
    return 0;
}

/* Copies the window into the image, and compares the bytes around it. It returns -1 for a window that does not fit. */
static int differs_around_window(const char *live, PyObject *window, PyObject *image) {
    if (!PyTuple_Check(window) || PyTuple_GET_SIZE(window) != 2) return -1;
    Py_ssize_t start = PyLong_AsSsize_t(PyTuple_GET_ITEM(window, 0)), size = PyByteArray_GET_SIZE(image);
    Py_ssize_t end = start < 0 ? -1 : PyLong_AsSsize_t(PyTuple_GET_ITEM(window, 1));
    if (start < 0 || end < start || size < end) return -1;
    char *bytes = PyByteArray_AS_STRING(image);
    memcpy(bytes + start, live + start, (size_t)(end - start));
    return memcmp(bytes, live, (size_t)start) || memcmp(bytes + end, live + end, (size_t)(size - end));
}

/* A key that has gone stays a difference. */
static int take_value(PyObject *probe, PyObject *live, PyObject *key) {
    PyObject *value = PyObject_GetItem(live, key);
    if (!value) return PyErr_ExceptionMatches(PyExc_Exception) ? (PyErr_Clear(), 1) : -1;
    PyObject *values = PyTuple_Pack(1, value);
    Py_DECREF(value);
    return values ? PyList_SetItem(probe, VALUES, values) : -1;
}

static int poll_differs(PyObject *function, PyObject *expected) {
    PyObject *now = PyObject_CallNoArgs(function);
    int result = now ? PyObject_RichCompareBool(now, expected, Py_NE) : -1;
    Py_XDECREF(now);
    return result;
}

/* There may be fewer keys than values: emptying `keys` is how a dict's probe is made to report a change. */
static int has_value_for_each_key(PyObject *keys, PyObject *values) {
    return PyTuple_Check(keys) && PyTuple_Check(values) && PyTuple_GET_SIZE(keys) <= PyTuple_GET_SIZE(values);
}

static int fields_differ(long kind, PyObject *live, PyObject *keys, PyObject *values, int follows) {
    int result;
    const void *address;
    switch (kind) {
    case DICT:
    case LIST:
        if (kind == DICT ? !PyDict_Check(live) || !has_value_for_each_key(keys, values)
                         : !PyList_Check(live) || !PyTuple_Check(values))
            break;
        Py_BEGIN_CRITICAL_SECTION(live);
        result = kind == DICT ? dict_differs(live, keys, values) : list_differs(live, values);
        Py_END_CRITICAL_SECTION();
        return result;
    case KEYS:
    case ATTRIBUTES:
        if ((kind == KEYS && !PyDict_Check(live)) || !has_value_for_each_key(keys, values)) break;
        return names_differ(live, keys, values, kind == ATTRIBUTES);
    case REGION:
        if (!PyLong_Check(live) || !(address = PyLong_AsVoidPtr(live))) break;
        if (PyBytes_Check(values))
            return memcmp(address, PyBytes_AS_STRING(values), (size_t)PyBytes_GET_SIZE(values)) != 0;
        if (!PyByteArray_Check(values)) break;
        if (!follows) return memcmp(address, PyByteArray_AS_STRING(values), (size_t)PyByteArray_GET_SIZE(values)) != 0;
        if ((result = differs_around_window(address, keys, values)) < 0) break;
        return result;
    case POLL:
        return poll_differs(live, values);
    case SIZE:
        result = PyObject_Size(live) != PyLong_AsSsize_t(values);
        return PyErr_Occurred() ? -1 : result;
    }
    PyErr_Clear(); /* the OverflowError of a kind, an address or a window */
    PyErr_Format(PyExc_TypeError, "a probe's kind is unknown, or its fields do not suit its kind");
    return -1;
}

/* Whether other code can run during a comparison of this kind, and replace the probe's fields. */
static int can_be_interleaved(long kind) {
#ifdef Py_GIL_DISABLED
    (void)kind;
    return 1;
#else
    return kind != DICT && kind != LIST && kind != REGION; /* These three run no Python code, and keep the GIL. */
#endif
}

/* Adds the owner of a probe that differs to the list `*owners`, which is made on first need. Returns 0 or -1. */
static int check_probe(PyObject *probe, PyObject **owners, int follows) {
    PyObject *fields[FIELDS];
    long kind = -1;
    int held = 0, valid = PyList_Check(probe);
    if (valid) {
        Py_BEGIN_CRITICAL_SECTION(probe);
        if ((valid = PyList_GET_SIZE(probe) == FIELDS && PyLong_Check(PyList_GET_ITEM(probe, KIND)))) {
            memcpy(fields, ((PyListObject *)probe)->ob_item, sizeof fields);
            kind = PyLong_AsLong(fields[KIND]);
            if ((held = can_be_interleaved(kind)))
                for (int at = LIVE; at < FIELDS; at++) Py_INCREF(fields[at]);
        }
        Py_END_CRITICAL_SECTION();
    }
    if (!valid) {
        PyErr_Format(PyExc_TypeError, "a probe is a list of %d fields, of which the first is an int", FIELDS);
        return -1;
    }
    int result = fields_differ(kind, fields[LIVE], fields[NAMES], fields[VALUES], follows);
    if (result > 0 && follows && kind == KEYS && PyTuple_GET_SIZE(fields[NAMES]) == 1)
        result = take_value(probe, fields[LIVE], PyTuple_GET_ITEM(fields[NAMES], 0));
    if (result > 0) {
        PyObject *owner = Py_NewRef(fields[OWNER]); /* Making a list can start the garbage collector. */
        if (!*owners) *owners = PyList_New(0);
        result = *owners ? PyList_Append(*owners, owner) : -1;
        Py_DECREF(owner);
    }
    if (held)
        for (int at = LIVE; at < FIELDS; at++) Py_DECREF(fields[at]);
    return result;
}

int probes_differ(PyObject *probes) {
    PyObject *owners = NULL;
    int result = 0;
    for (Py_ssize_t at = 0; !result && !owners && at < PyTuple_GET_SIZE(probes); at++)
        result = check_probe(PyTuple_GET_ITEM(probes, at), &owners, 0);
    result = result ? -1 : owners != NULL;
    Py_XDECREF(owners);
    return result;
}

static PyObject *check_probes(PyObject *const *args, Py_ssize_t count, int follows) {
    if (!check_argument_count(count, 1)) return NULL;
    if (!PyTuple_Check(args[0])) return PyErr_Format(PyExc_TypeError, "takes a tuple of probes");
    PyObject *owners = NULL;
    for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(args[0]); at++) {
        if (check_probe(PyTuple_GET_ITEM(args[0], at), &owners, follows)) {
            Py_XDECREF(owners);
            return NULL;
        }
    }
    return owners ? owners : Py_NewRef(Py_None);
}

/* changed(probes) -> the owners of the probes that differ, or None */
static PyObject *changed_method(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    return check_probes(args, count, 0);
}

/* follow(probes) -> the owners of the probes that differ in more than what it has taken in, or None */
static PyObject *follow_method(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    return check_probes(args, count, 1);
}

PyMethodDef probes_methods[] = {FAST_METHOD(changed), FAST_METHOD(follow), {NULL, NULL, 0, NULL}};
