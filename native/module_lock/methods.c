/* The functions that isolate.locks calls. Addresses are integers, and a lock is its index. */
#include "module_lock.h"
#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>

#ifdef NO_TRAMPOLINE
#define function_of(address) ((struct function *)NULL)
#define stub_for(address) 0
#endif

static uintptr_t target_of(uintptr_t address) {
    const struct function *function = function_of(address);
    return function ? function->target : address;
}

/* target_of(address): the function behind a stub. Any other address is returned as it is. */
static PyObject *target_of_method(PyObject *Py_UNUSED(module), PyObject *address) {
    uintptr_t target = target_of(PyLong_AsUnsignedLong(address));
    return PyErr_Occurred() ? NULL : PyLong_FromUnsignedLong(target);
}

/* target_function(): the same, for the helper to call. */
static PyObject *target_function(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromVoidPtr(target_of);
}

/* stub_for(address): the other way round. */
static PyObject *stub_for_method(PyObject *Py_UNUSED(module), PyObject *address) {
    uintptr_t stub = stub_for(PyLong_AsUnsignedLong(address));
    return PyErr_Occurred() ? NULL : stub ? PyLong_FromUnsignedLong(stub) : Py_NewRef(address);
}

#ifndef NO_TRAMPOLINE
static PyObject *os_error(int number) {
    errno = number;
    return PyErr_SetFromErrno(PyExc_OSError);
}

/* set_up(start, size): once, with the interpreter's place in memory. Returns whether longjmp can be followed. */
static PyObject *set_up(PyObject *Py_UNUSED(module), PyObject *arguments) {
    if (!PyArg_ParseTuple(arguments, "kk", &interpreter.start, &interpreter.size)) return NULL;
    /* The GIL's condition variable is part of this structure. */
    void *runtime = dlsym(RTLD_DEFAULT, "_PyRuntime");
    Dl_info unused;
    ElfW(Sym) *symbol;
    if (runtime && dladdr1(runtime, &unused, (void **)&symbol, RTLD_DL_SYMENT) && symbol)
        python_runtime = (struct range){(uintptr_t)runtime, symbol->st_size};
    is_gil_enabled = Py_XNewRef(PySys_GetObject("_is_gil_enabled"));
    int error = set_up_threads();
    return error || (error = watch_forks()) ? os_error(error) : PyBool_FromLong(learn_jump_buffers());
}

static int describe_object(struct dl_phdr_info *object, size_t Py_UNUSED(size), void *file) {
    fprintf(file, "%lu %lu %u %s%c", object->dlpi_addr, (uintptr_t)object->dlpi_phdr, object->dlpi_phnum,
            object->dlpi_name, '\0');
    return 0;
}

/* loaded_objects() -> b"base headers count name\0...". No object is made under the loader's lock, where a finaliser
   that unloads a library would deadlock. */
static PyObject *loaded_objects(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    char *text;
    size_t size;
    FILE *file = open_memstream(&text, &size);
    if (!file) return PyErr_NoMemory();
    dl_iterate_phdr(describe_object, file);
    if (fclose(file)) return PyErr_NoMemory();
    PyObject *result = PyBytes_FromStringAndSize(text, size);
    free(text);
    return result;
}

/* tracked_objects(gc): gc.get_objects() without its tuples. If one that another thread is still filling were held when
   threads switch, that thread would fail. */
static PyObject *tracked_objects(PyObject *Py_UNUSED(module), PyObject *gc) {
    PyObject *found = PyObject_CallMethod(gc, "get_objects", NULL);
    for (Py_ssize_t i = 0; found && i < PyList_GET_SIZE(found); i++)
        if (PyTuple_CheckExact(PyList_GET_ITEM(found, i))) PyList_SetItem(found, i, Py_NewRef(Py_None));
    return found;
}

static int to_lock(PyObject *index, void *lock) {
    long at = index == Py_None ? 0 : PyLong_AsLong(index);
    if (at < 0 || at >= MAX_LOCKS) return os_error(ENOBUFS), 0;
    *(struct lock **)lock = index == Py_None ? NULL : &locks[at];
    return 1;
}

/* describe_lock(lock, name, ranges, own): `ranges` is the bytes of an array, whose first `own` are its libraries. */
static PyObject *describe_lock(PyObject *Py_UNUSED(module), PyObject *arguments) {
    struct lock *lock;
    const char *name, *bytes;
    Py_ssize_t size, own;
    if (!PyArg_ParseTuple(arguments, "O&yy#n", to_lock, &lock, &name, &bytes, &size, &own)) return NULL;
    struct ranges *ranges = malloc(sizeof *ranges + size);
    if (!ranges || !(name = strdup(name))) return free(ranges), PyErr_NoMemory();
    *ranges = (struct ranges){own, size / sizeof *ranges->at};
    memcpy(ranges->at, bytes, size);
    lock->name = name;
    lock->ranges = ranges;
    Py_RETURN_NONE;
}

/* new_stub(target, kind, name, library, code, data), where the last three are (start, size). It starts out exempt. */
static PyObject *new_stub(PyObject *Py_UNUSED(module), PyObject *arguments) {
    struct function model = {0};
    const char *name;
    if (!PyArg_ParseTuple(arguments, "kiy(kk)(kk)(kk)", &model.target, &model.kind, &name, &model.library.start,
                          &model.library.size, &model.code.start, &model.code.size, &model.data.start,
                          &model.data.size))
        return NULL;
    const struct function *function = (model.name = strdup(name)) ? add_function(&model) : NULL;
    return function ? PyLong_FromUnsignedLong(stub_of(function)) : os_error(errno);
}

/* assign(stub, lock or None) */
static PyObject *assign(PyObject *Py_UNUSED(module), PyObject *arguments) {
    uintptr_t stub;
    struct lock *lock;
    if (!PyArg_ParseTuple(arguments, "kO&", &stub, to_lock, &lock)) return NULL;
    if (!function_of(stub)) return os_error(EINVAL);
    function_of(stub)->lock = lock;
    Py_RETURN_NONE;
}

/* use_one_address(stub): the library is about to know the function by its stub. */
static PyObject *use_one_address(PyObject *Py_UNUSED(module), PyObject *stub) {
    struct function *function = function_of(PyLong_AsUnsignedLong(stub));
    if (!function) return os_error(EINVAL);
    function->has_one_address = true;
    Py_RETURN_NONE;
}

/* merge(old, new): moves every function from one lock to the other, at a moment when no other thread holds the old. */
static PyObject *merge(PyObject *Py_UNUSED(module), PyObject *arguments) {
    struct lock *old, *new;
    if (!PyArg_ParseTuple(arguments, "O&O&", to_lock, &old, to_lock, &new)) return NULL;
    static struct function merging = {.name = "lock_module"};
    merging.lock = old;
    struct thread *thread = this_thread();
    struct call *holder = old->holder;
    Py_BEGIN_ALLOW_THREADS;
    struct call *call = holder && holder->thread == thread ? NULL : enter_slowly(&merging, 0);
    for (size_t i = 0; i < function_count; i++)
        if (functions[i].lock == old) functions[i].lock = new;
    if (call) end_call(call);
    Py_END_ALLOW_THREADS;
    Py_RETURN_NONE;
}

static PyObject *is_lost(PyObject *Py_UNUSED(module), PyObject *index) {
    struct lock *lock;
    return to_lock(index, &lock) ? PyBool_FromLong(lock->is_lost) : NULL;
}

/* find_pointers(start, size, low, high) -> [(address, value, stub)], for the words that point to a function between
   `low` and `high` that has a stub. */
static PyObject *find_pointers(PyObject *Py_UNUSED(module), PyObject *arguments) {
    uintptr_t start, size, low, high;
    if (!PyArg_ParseTuple(arguments, "kkkk", &start, &size, &low, &high)) return NULL;
    PyObject *found = PyList_New(0);
    for (uintptr_t at = (start + 7) & -8; found && at + 8 <= start + size; at += 8) {
        uintptr_t value = read_word(at), stub = value >= low && value < high ? stub_for(value) : 0;
        if (!stub) continue;
        PyObject *item = Py_BuildValue("kkk", at, value, stub);
        if (!item || PyList_Append(found, item)) Py_CLEAR(found);
        Py_XDECREF(item);
    }
    return found;
}

/* replace_word(address, old, new, protection), where `protection` is that of the page. */
static PyObject *replace_word(PyObject *Py_UNUSED(module), PyObject *arguments) {
    uintptr_t address, old, new;
    int protection;
    if (!PyArg_ParseTuple(arguments, "kkki", &address, &old, &new, &protection)) return NULL;
    void *page = (void *)(address & -(uintptr_t)sysconf(_SC_PAGESIZE));
    if (!(protection & PROT_WRITE) && mprotect(page, 1, protection | PROT_WRITE)) return os_error(errno);
    atomic_compare_exchange_strong((_Atomic uintptr_t *)address, &old, new);
    if (!(protection & PROT_WRITE)) mprotect(page, 1, protection);
    Py_RETURN_NONE;
}

/* waits() -> {waiter: (holder, library)}, with threads as threading.get_ident() gives them. None unless this thread is
   in a library. */
static PyObject *waits(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    const struct thread *own = pthread_getspecific(thread_key);
    if (!own || !own->depth) Py_RETURN_NONE;
    PyObject *found = PyDict_New();
    for (const struct thread *thread = threads; thread && found; thread = thread->next) {
        const struct lock *lock = thread->awaited;
        const struct call *holder = lock ? lock->holder : NULL;
        if (!holder || !holder->function) continue;
        PyObject *entry = Py_BuildValue("{k(kN)}", thread->handle, holder->thread->handle,
                                        PyUnicode_DecodeFSDefault(lock->name));
        if (!entry || PyDict_Update(found, entry)) Py_CLEAR(found);
        Py_XDECREF(entry);
    }
    return found;
}

#define FORK_HOOK(name) \
    static PyObject *name##_method(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) { \
        name(); \
        Py_RETURN_NONE; \
    }
FORK_HOOK(before_fork)
FORK_HOOK(after_other_hooks)
FORK_HOOK(after_fork)
#endif

PyMethodDef module_locks_methods[] = {
    {"stub_for", stub_for_method, METH_O, NULL},
    {"target_function", target_function, METH_NOARGS, NULL},
    {"target_of", target_of_method, METH_O, NULL},
#ifndef NO_TRAMPOLINE
    {"after_fork", after_fork_method, METH_NOARGS, NULL},
    {"after_other_hooks", after_other_hooks_method, METH_NOARGS, NULL},
    {"assign", assign, METH_VARARGS, NULL},
    {"before_fork", before_fork_method, METH_NOARGS, NULL},
    {"describe_lock", describe_lock, METH_VARARGS, NULL},
    {"find_pointers", find_pointers, METH_VARARGS, NULL},
    {"is_lost", is_lost, METH_O, NULL},
    {"loaded_objects", loaded_objects, METH_NOARGS, NULL},
    {"merge", merge, METH_VARARGS, NULL},
    {"new_stub", new_stub, METH_VARARGS, NULL},
    {"replace_word", replace_word, METH_VARARGS, NULL},
    {"set_up", set_up, METH_VARARGS, NULL},
    {"tracked_objects", tracked_objects, METH_O, NULL},
    {"use_one_address", use_one_address, METH_O, NULL},
    {"waits", waits, METH_NOARGS, NULL},
#endif
    {NULL},
};
