/* isolate._speedups: the code that runs for every sample, the hooks on classes, and ../module_lock. It is written
   against Python's own API, because a call through cffi drops the GIL and cannot take Python objects. It shares no
   state with the helper. */
#include "module.h"

/* Groups the functions of one source file under one attribute of the module. */
static int add_namespace(PyObject *module, const char *name, PyMethodDef *methods) {
    PyObject *group = PyModule_New(name);
    int failed = !group || PyModule_AddFunctions(group, methods) || PyModule_AddObjectRef(module, name, group);
    Py_XDECREF(group);
    return failed;
}

static int execute(PyObject *module) {
    const struct {
        const char *name;
        PyMethodDef *methods;
    } groups[] = {
        {"calls", calls_methods},     {"checksums", checksums_methods}, {"constructors", constructors_methods},
        {"packets", packets_methods}, {"probes", probes_methods},       {"records", records_methods},
        {"rows", rows_methods},       {"series", series_methods},       {"simple", simple_methods},
        {"module_locks", module_locks_methods},
    };
    for (size_t at = 0; at < sizeof groups / sizeof *groups; at++)
        if (add_namespace(module, groups[at].name, groups[at].methods)) return -1;
    int failed = PyModule_AddType(module, &probes_unbound) || PyModule_AddIntMacro(module, MAX_INLINE_BYTES) ||
                 PyModule_AddIntMacro(module, MAX_BUFFERS) || PyModule_AddIntMacro(module, RECORD_HEADER_BYTES);
    return failed ? -1 : 0;
}

static PyModuleDef_Slot slots[] = {
    {Py_mod_exec, execute},
#ifdef Py_mod_gil
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "isolate._speedups", .m_slots = slots};

PyMODINIT_FUNC PyInit__speedups(void) { return PyModuleDef_Init(&definition); }
