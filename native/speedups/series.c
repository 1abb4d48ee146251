/* The sandbox's loop over a series of calls, for as long as each returns a simple value and changes nothing.
   _process/server.py does the same steps for any call, and takes over at the first call of which more must be said. */
#include "module.h"

enum argument { FOLLOWING, PLAN_FOR, CURSOR, TYPES, SCRATCH, SERVER, CHECK_FILES, ARGUMENTS };

struct server {
    volatile int64_t *requests, *offered, *note;
    int64_t (*mark)(void);
    void (*check_connections)(int is_thorough); /* or NULL */
    int64_t number, thorough_until, last_mark, modules;
};

/* How to make the calls of one dataset, and to see that they have changed nothing before the next periodic check. */
struct plan {
    PyObject *function, *dataset, *probes;
    double due_at;
};

static int find_plan(PyObject *tokens, PyObject *plans, PyObject *plan_for, struct plan *plan) {
    PyObject *found = PyDict_GetItemWithError(plans, tokens);
    if (!found) {
        if (PyErr_Occurred() || !(found = PyObject_CallOneArg(plan_for, tokens))) return -1;
        int failed = PyDict_SetItem(plans, tokens, found);
        Py_DECREF(found);
        if (failed) return -1;
    }
    PyTypeObject *tuple = &PyTuple_Type;
    return -!PyArg_ParseTuple(found, "OOO!d", &plan->function, &plan->dataset, tuple, &plan->probes, &plan->due_at);
}

/* Returns the size of the value in the scratch memory, or 0 if the call is not for this loop, or -1. */
static Py_ssize_t pack_if_quiet(PyObject *value, PyObject *const *args, struct server *server, struct plan *plan) {
    if (PyDict_GET_SIZE(PyImport_GetModuleDict()) != server->modules || nanoseconds() * 1e-9 >= plan->due_at) return 0;
    int differs = probes_differ(plan->probes);
    if (differs) return differs < 0 ? -1 : 0;
    Py_ssize_t size = simple_write(value, args[TYPES], true, args[SCRATCH], Py_None);
    return size <= 0 || server->mark() == server->last_mark ? size : 0;
}

static PyObject *serve(PyObject *const *args, struct cursor *cursor, struct server *server, PyObject *plans) {
    PyObject *following = args[FOLLOWING], *tokens = NULL;
    struct plan plan = {NULL, NULL, NULL, 0};
    for (;;) {
        Py_ssize_t left = PyList_GET_SIZE(following);
        PyObject *next = left ? PyList_GET_ITEM(following, left - 1) : Py_None;
        if (!PyTuple_Check(next) || PyTuple_GET_SIZE(next) != 2) return PyErr_Format(PyExc_TypeError, "takes pairs");
        if (tokens != PyTuple_GET_ITEM(next, 0) &&
            find_plan(tokens = PyTuple_GET_ITEM(next, 0), plans, args[PLAN_FOR], &plan))
            return NULL;
        *server->offered = *server->note = 0;
        PyObject *given[] = {plan.dataset, PyTuple_GET_ITEM(next, 1)};
        PyObject *value = PyObject_Vectorcall(plan.function, given, 2, NULL);
        Py_ssize_t size = value && left > 1 ? pack_if_quiet(value, args, server, &plan) : 0;
        if (size < 0) Py_CLEAR(value);
        if (size <= 0 || cursor->at + RECORD_HEADER_BYTES + size > cursor->end) return value;
        Py_DECREF(value); /* If freeing it crashes, this sample is the one. */
        if (args[CHECK_FILES] != Py_None) {
            PyObject *nothing = PyObject_CallNoArgs(args[CHECK_FILES]);
            if (!nothing) return NULL;
            Py_DECREF(nothing);
        }
        if (server->check_connections) {
            Py_BEGIN_ALLOW_THREADS
            server->check_connections(server->number <= server->thorough_until);
            Py_END_ALLOW_THREADS
        }
        if (write_record(cursor, server->number, PyByteArray_AS_STRING(args[SCRATCH]), size, ONLY_VALUE, 0) ||
            PyList_SetSlice(following, left - 1, left, NULL))
            return NULL;
        *server->requests = ++server->number;
    }
}

/* serve(following, plan_for, cursor, types, scratch, server, check_files) -> the value of the first call not logged
   `following` has (tokens, index) for each call, last first, and those that are logged are removed. `plan_for(tokens)`
   gives the fields of a plan, `server` has the bytes of its struct, and `check_files` may be None. */
static PyObject *serve_method(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    struct cursor *cursor;
    struct server server;
    if (!check_argument_count(count, ARGUMENTS) || !(cursor = cursor_in(args[CURSOR]))) return NULL;
    if (!PyList_Check(args[FOLLOWING]) || !PyBytes_Check(args[SERVER]) ||
        PyBytes_GET_SIZE(args[SERVER]) != sizeof server)
        return PyErr_Format(PyExc_TypeError, "takes a list, and the bytes of a server");
    memcpy(&server, PyBytes_AS_STRING(args[SERVER]), sizeof server);
    PyObject *plans = PyDict_New(), *value = plans ? serve(args, cursor, &server, plans) : NULL;
    Py_XDECREF(plans);
    return value;
}

PyMethodDef series_methods[] = {FAST_METHOD(serve), {NULL, NULL, 0, NULL}};
