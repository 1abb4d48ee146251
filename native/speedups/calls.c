/* The caller's side of one call in which nothing has changed at either end. _supervise/quick_call.py says when that is
   so, and Python takes over wherever this stops. */
#include "module.h"

enum argument { PROBES, REQUEST, SOCKET, TYPES, PACKING, SCRATCH, ENDING, ARGUMENTS };
enum { PLAIN_PACKET = 1, RETURNED = 0 };

static bool is_number(PyObject *thing, long number) {
    return PyLong_CheckExact(thing) && PyLong_AsLong(thing) == number;
}

/* Returns the value in a packet whose reply has these fields behind it. Otherwise NULL, perhaps with an exception. */
static PyObject *value_in(PyObject *packet, PyObject *types, PyObject *ending) {
    if (packet == Py_None || !is_number(PyTuple_GET_ITEM(packet, 0), PLAIN_PACKET)) return NULL;
    if (PyTuple_GET_SIZE(PyTuple_GET_ITEM(packet, 2))) return NULL;
    PyObject *body = PyTuple_GET_ITEM(packet, 1), *value = NULL;
    PyObject *reply = simple_read(PyBytes_AS_STRING(body), PyBytes_GET_SIZE(body), types, Py_None);
    if (reply && PyTuple_Check(reply) && PyTuple_GET_SIZE(reply) > 2 &&
        is_number(PyTuple_GET_ITEM(reply, 0), RETURNED)) {
        PyObject *rest = PyTuple_GetSlice(reply, 2, PY_SSIZE_T_MAX);
        if (rest && PyObject_RichCompareBool(rest, ending, Py_EQ) > 0) value = Py_NewRef(PyTuple_GET_ITEM(reply, 1));
        Py_XDECREF(rest);
    }
    Py_XDECREF(reply);
    return value;
}

/* Python meets the same error again, unless it is a signal handler's. */
static PyObject *unless_interrupted(PyObject *kind, PyObject *result) {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(kind)) return NULL;
    PyErr_Clear();
    return Py_NewRef(result);
}

/* call(probes, request, socket, types, packing, scratch, the reply's expected last fields) -> None if nothing was sent,
   (True, the value), or (False, the packet that has come instead or None) */
static PyObject *call_method(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (!check_argument_count(count, ARGUMENTS)) return NULL;
    if (!PyTuple_Check(args[PROBES])) return PyErr_Format(PyExc_TypeError, "takes a tuple of probes");
    int socket = (int)PyLong_AsLong(args[SOCKET]), differs = PyErr_Occurred() ? -1 : probes_differ(args[PROBES]);
    if (differs) return differs < 0 ? NULL : Py_NewRef(Py_None);
    Py_ssize_t size = simple_write(args[REQUEST], args[TYPES], false, args[PACKING], Py_None);
    if (size <= 0) return size ? NULL : Py_NewRef(Py_None);
    PyObject *sent = send_packet(socket, PLAIN_PACKET, PyByteArray_AS_STRING(args[PACKING]), (size_t)size, NULL);
    Py_XDECREF(sent); /* It is a bool. */
    if (sent != Py_True) return unless_interrupted(PyExc_EOFError, Py_None);
    PyObject *packet = receive_packet(socket, args[SCRATCH]);
    if (!packet && !(packet = unless_interrupted(PyExc_EOFError, Py_None))) return NULL;
    PyObject *value = value_in(packet, args[TYPES], args[ENDING]), *result;
    if (value) result = Py_BuildValue("ON", Py_True, value);
    else result = Py_BuildValue("ON", Py_False, unless_interrupted(PyExc_ValueError, packet));
    Py_DECREF(packet);
    return result;
}

PyMethodDef calls_methods[] = {FAST_METHOD(call), {NULL, NULL, 0, NULL}};
