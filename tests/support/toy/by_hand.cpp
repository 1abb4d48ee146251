/* An extension that is written against Python's own API. It is built under several names. */
#include <Python.h>
#include <pthread.h>
#include <stdexcept>
#include "toy.h"

#define FUNCTION(name) static PyObject *name(PyObject *, [[maybe_unused]] PyObject *argument)
#define NUMBER static_cast<int>(PyLong_AsLong(argument))

template <class Work> static PyObject *without_gil(Work work) {
    long result;
    Py_BEGIN_ALLOW_THREADS result = work();
    Py_END_ALLOW_THREADS return PyLong_FromLong(result);
}

FUNCTION(race) { return without_gil([value = NUMBER] { return toy_race(value); }); }
FUNCTION(race_with_gil) { return PyLong_FromLong(toy_race(NUMBER)); }
FUNCTION(indirect) { return without_gil([value = NUMBER] { return toy_indirect(value); }); }
FUNCTION(crash) { return PyLong_FromLong(toy_crash(NUMBER)); }

static toy_callback *volatile stored;
FUNCTION(race_by_pointer) { return without_gil([value = NUMBER] { return stored(value); }); }

static void *race_as_last_call(void *value) { return reinterpret_cast<void *(*)(void *)>((void *)stored)(value); }
FUNCTION(race_in_own_thread) {
    return without_gil([value = PyLong_AsLong(argument)] {
        pthread_t thread;
        void *result;
        pthread_create(&thread, nullptr, race_as_last_call, reinterpret_cast<void *>(value));
        pthread_join(thread, &result);
        return static_cast<int>(reinterpret_cast<long>(result));
    });
}

/* It is right only because no other thread can run between the test and the assignment. */
static void *handle;
FUNCTION(reopen) {
    handle = toy_open();
    Py_RETURN_NONE;
}

static PyObject *close_once(PyObject *module, PyObject *) {
#ifdef Py_GIL_DISABLED
    Py_BEGIN_CRITICAL_SECTION(module);
#endif
    if (handle) {
        toy_close(handle);
        handle = nullptr;
    }
#ifdef Py_GIL_DISABLED
    Py_END_CRITICAL_SECTION();
#endif
    return Py_NewRef(module);
}

static thread_local PyObject *callback;
static int call_python(int value) {
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *result = PyObject_CallFunction(callback, "i", value);
    value = result ? PyLong_AsLong(result) : -1;
    Py_XDECREF(result);
    PyGILState_Release(state);
    return value;
}

FUNCTION(call_with_gil) {
    callback = argument;
    int result = toy_call(call_python, 7);
    return PyErr_Occurred() ? nullptr : PyLong_FromLong(result);
}

FUNCTION(call) {
    callback = argument;
    PyObject *result = without_gil([] { return toy_call(call_python, 7); });
    return PyErr_Occurred() ? Py_DECREF(result), nullptr : result;
}

static int enter_again(int value) { return toy_identity(value) + 1; }
static int race_again(int value) { return toy_race(value + 1) - 1; }
FUNCTION(through_thread) { return without_gil([value = NUMBER] { return toy_call_in_thread(enter_again, value); }); }
FUNCTION(through_openmp) { return without_gil([count = NUMBER] { return toy_call_in_openmp(enter_again, count); }); }
FUNCTION(start_thread) { return PyLong_FromLong(toy_start_thread(race_again, NUMBER)); }

FUNCTION(catch_exception) {
    return without_gil([value = NUMBER] {
        try {
            return toy_throw(value);
        } catch (const std::runtime_error &error) {
            return atoi(error.what());
        }
    });
}

static int throw_own(int value) { throw value; }
FUNCTION(throw_through) {
    try {
        return PyLong_FromLong(toy_call(throw_own, NUMBER));
    } catch (int value) {
        return PyLong_FromLong(value);
    }
}

static thread_local jmp_buf way_out;
static int jump_back(int) { longjmp(way_out, 1); }
FUNCTION(jump_from_library) { return PyLong_FromLong(setjmp(way_out) ? NUMBER : toy_jump(&way_out)); }
FUNCTION(jump_from_callback) { return PyLong_FromLong(setjmp(way_out) ? NUMBER : toy_call_plainly(jump_back)); }

static void *exit_inside(void *) { return reinterpret_cast<void *>(toy_exit_thread(0) + 1L); }
FUNCTION(end_a_thread_inside) {
    pthread_t thread;
    pthread_create(&thread, nullptr, exit_inside, nullptr);
    pthread_join(thread, nullptr);
    return Py_NewRef(argument);
}

FUNCTION(addresses_agree) {
    toy_callback *field = toy_race;
    return PyBool_FromLong(toy_is_race(toy_race) && toy_get_race() == toy_race && toy_points_to_race(&field));
}

#ifdef __x86_64__
typedef double wide __attribute__((vector_size(32)));
extern "C" wide toy_double_each(wide values);
__attribute__((target("avx"))) static bool wide_vectors_arrive() {
    wide doubled = toy_double_each(wide{1, 2, 3, 4});
    return doubled[0] == 2 && doubled[3] == 8;
}
#endif

FUNCTION(arguments_arrive) {
    return without_gil([] {
        toy_block block;
        for (int at = 0; at < 64; at++) block.values[at] = at;
        errno = EDOM;
        bool right = toy_fail_with(ERANGE) == EDOM && errno == ERANGE;
        toy_block sum = toy_add(block, 1, 2, 3, 4, 5, 6, 7, 8, 9, block);
        for (int at = 0; at < 64; at++) right &= sum.values[at] == 2 * at + 285;
        right &= toy_sum(10, 1., 2., 3., 4., 5., 6., 7., 8., 9., 10.) == 385;
        right &= toy_triple(1 + 0x1p-60L) == 3 + 0x3p-60L;
#ifdef __x86_64__
        right &= !__builtin_cpu_supports("avx") || wide_vectors_arrive();
#endif
        return right;
    });
}

#define ENTRY(name) {#name, name, METH_O, nullptr}
static PyMethodDef methods[] = {
    ENTRY(race), ENTRY(race_with_gil), ENTRY(indirect), ENTRY(crash), ENTRY(race_by_pointer), ENTRY(race_in_own_thread),
    ENTRY(reopen), ENTRY(close_once), ENTRY(call), ENTRY(call_with_gil), ENTRY(through_thread), ENTRY(through_openmp),
    ENTRY(start_thread), ENTRY(catch_exception), ENTRY(throw_through), ENTRY(jump_from_library),
    ENTRY(jump_from_callback), ENTRY(end_a_thread_inside), ENTRY(addresses_agree), ENTRY(arguments_arrive), {},
};

static PyModuleDef_Slot slots[] = {
#ifdef Py_mod_gil
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "by_hand", nullptr, 0, methods, slots};

PyMODINIT_FUNC INITIALISE() {
    stored = toy_race;
    return PyModuleDef_Init(&definition);
}
