/* Checksums of values. They run no Python code, and with the GIL they change no reference count, so a forked process
   keeps sharing the pages that they read. */
#include "module.h"
#include "digest.h"

enum { MAX_DEPTH = 48, BYTES_PER_STEP = 128, SAMPLED_ENTRIES = 8 };

#ifdef Py_GIL_DISABLED
#define HOLD(object) Py_INCREF(object)
#define LET_GO(object) Py_DECREF(object)
#else
#define HOLD(object) (void)0
#define LET_GO(object) (void)0
#endif

struct walk {
    uint64_t state;
    Py_ssize_t steps, limit;
    PyTypeObject *number_type;
    PyObject *foreign;
};

/* The functions that visit return 0, 1 if the limit is passed, or -1 with an exception set. */
static int visit(struct walk *walk, PyObject *thing, int depth);

static int add_word(struct walk *walk, char tag, uint64_t word) {
    walk->state = digest_step(digest_step(walk->state, (uint64_t)tag), word);
    return 0;
}

static int add_bytes(struct walk *walk, char tag, const void *start, Py_ssize_t size) {
    walk->steps += size / BYTES_PER_STEP;
    return walk->steps > walk->limit || add_word(walk, tag, digest_bytes(start, (size_t)size));
}

static int add_foreign(struct walk *walk, PyObject *thing) {
    const char *name = Py_TYPE(thing)->tp_name;
    return add_bytes(walk, 'o', name, (Py_ssize_t)strlen(name)) ? 1 : PyList_Append(walk->foreign, thing);
}

static Py_ssize_t size_of(PyObject *thing) {
    return PyDict_Check(thing) ? PyDict_GET_SIZE(thing) : PyAnySet_Check(thing) ? PySet_GET_SIZE(thing) : Py_SIZE(thing);
}

static int is_container(PyObject *thing) {
    return PyList_Check(thing) || PyTuple_Check(thing) || PyDict_Check(thing) || PyAnySet_Check(thing);
}

/* The key in a slot of a set's table, or NULL if the slot is free or its key was removed. */
static PyObject *set_key(PyObject *set, Py_ssize_t slot) {
    if (slot > ((PySetObject *)set)->mask) return NULL;
    setentry *entry = &((PySetObject *)set)->table[slot];
    return entry->hash == -1 ? NULL : entry->key;
}

static int visit_entries(struct walk *walk, PyObject *thing, int depth) {
    int result = 0;
    PyObject *key, *value;
    if (PyDict_Check(thing)) {
        for (Py_ssize_t cursor = 0; !result && PyDict_Next(thing, &cursor, &key, &value);) {
            HOLD(value);
            if (!(result = visit(walk, key, depth))) result = visit(walk, value, depth);
            LET_GO(value);
        }
    } else if (PyAnySet_Check(thing)) { /* Equal sets can differ in order, so the keys' checksums are summed. */
        uint64_t before = walk->state, sum = 0;
        for (Py_ssize_t slot = 0; !result && slot <= ((PySetObject *)thing)->mask; slot++) {
            if (!(key = set_key(thing, slot))) continue;
            walk->state = 0;
            result = visit(walk, key, depth);
            sum += digest_step(walk->state, walk->state >> 32);
        }
        walk->state = digest_step(before, sum);
    } else {
        for (Py_ssize_t at = 0; !result && at < Py_SIZE(thing); at++)
            result = visit(walk, PySequence_Fast_ITEMS(thing)[at], depth);
    }
    return result;
}

static int visit_container(struct walk *walk, PyObject *thing, int depth) {
    Py_ssize_t size = size_of(thing);
    if (depth > MAX_DEPTH || walk->steps + size > walk->limit) {
        walk->steps += depth > MAX_DEPTH ? PY_SSIZE_T_MAX / 2 : size;
        return 1;
    }
    add_word(walk, PyList_Check(thing) ? '[' : PyTuple_Check(thing) ? '(' : '{', (uint64_t)size);
    int result;
    Py_BEGIN_CRITICAL_SECTION(thing);
    result = visit_entries(walk, thing, depth + 1);
    Py_END_CRITICAL_SECTION();
    return result || !Py_TYPE(thing)->tp_dictoffset ? result : add_foreign(walk, thing);
}

static int visit_value(struct walk *walk, PyObject *thing, int depth) {
    if (PyUnicode_Check(thing)) {
#if PY_VERSION_HEX < 0x030C0000
        if (PyUnicode_READY(thing)) return -1;
#endif
        return add_bytes(walk, 'u', PyUnicode_DATA(thing), PyUnicode_GET_LENGTH(thing) * PyUnicode_KIND(thing));
    }
    if (PyLong_Check(thing)) {
        int overflow;
        long long value = PyLong_AsLongLongAndOverflow(thing, &overflow);
        return overflow ? add_foreign(walk, thing) : add_word(walk, PyBool_Check(thing) ? '?' : 'i', (uint64_t)value);
    }
    if (thing == Py_None) return add_word(walk, 'n', 0);
    if (PyFloat_CheckExact(thing)) {
        uint64_t bits;
        memcpy(&bits, &((PyFloatObject *)thing)->ob_fval, sizeof bits);
        return add_word(walk, 'f', bits);
    }
    if (PyBytes_Check(thing)) return add_bytes(walk, 'b', PyBytes_AS_STRING(thing), PyBytes_GET_SIZE(thing));
    if (is_container(thing)) return visit_container(walk, thing, depth);
    if (!PyObject_TypeCheck(thing, walk->number_type) || Py_TYPE(thing)->tp_flags & Py_TPFLAGS_HEAPTYPE)
        return add_foreign(walk, thing);
    Py_buffer buffer;
    if (PyObject_GetBuffer(thing, &buffer, PyBUF_SIMPLE)) return -1;
    int result = add_bytes(walk, 'x', buffer.buf, buffer.len);
    PyBuffer_Release(&buffer);
    return result;
}

static int visit(struct walk *walk, PyObject *thing, int depth) {
    if (++walk->steps > walk->limit) return 1;
    HOLD(thing);
    int result = visit_value(walk, thing, depth);
    LET_GO(thing);
    return result;
}

/* of_value(thing, limit, NumPy's number type) -> (checksum or None if over the limit, steps, foreign objects)

   Only the types' names stand for objects that are not built in. The caller must add what those hold. */
static PyObject *of_value_method(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (!check_argument_count(count, 3)) return NULL;
    if (!PyType_Check(args[2])) return PyErr_Format(PyExc_TypeError, "takes a type as its last argument");
    struct walk walk = {.limit = PyLong_AsSsize_t(args[1]), .number_type = (PyTypeObject *)args[2]};
    if (PyErr_Occurred() || !(walk.foreign = PyList_New(0))) return NULL;
    if (walk.limit > PY_SSIZE_T_MAX / 4) walk.limit = PY_SSIZE_T_MAX / 4;
    int result = visit(&walk, args[0], 0);
    if (result < 0) {
        Py_DECREF(walk.foreign);
        return NULL;
    }
    PyObject *checksum = result ? Py_NewRef(Py_None) : PyLong_FromUnsignedLongLong(walk.state);
    return Py_BuildValue("NnN", checksum, walk.steps, walk.foreign);
}

/* sample(list, tuple, dict or set) -> (bytes, a list of a few entries from all over it)

   Two results are equal if the size is, and the entries are the very same. The bytes are compared first and tell
   that, so `==` is never called on an entry. The list keeps the entries' addresses from being used again. */
static PyObject *sample_method(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (!check_argument_count(count, 1)) return NULL;
    PyObject *live = args[0], *entries;
    if (!is_container(live)) return PyErr_Format(PyExc_TypeError, "takes a list, tuple, dict or set");
    if (!(entries = PyList_New(0))) return NULL;
    uintptr_t words[1 + 2 * SAMPLED_ENTRIES] = {0};
    int failed = 0;
    Py_BEGIN_CRITICAL_SECTION(live);
    Py_ssize_t size = size_of(live);
    words[0] = (uintptr_t)size;
    for (Py_ssize_t at = 0; at < SAMPLED_ENTRIES && size && !failed; at++) {
        Py_ssize_t position = (size - 1) * at / (SAMPLED_ENTRIES - 1);
        PyObject *key = NULL, *value = NULL;
        if (PyDict_Check(live))
            PyDict_Next(live, &position, &key, &value);
        else
            value = PyAnySet_Check(live) ? set_key(live, position) : PySequence_Fast_ITEMS(live)[position];
        words[1 + 2 * at] = (uintptr_t)key, words[2 + 2 * at] = (uintptr_t)value;
        failed = (key && PyList_Append(entries, key)) || (value && PyList_Append(entries, value));
    }
    Py_END_CRITICAL_SECTION();
    if (failed) {
        Py_DECREF(entries);
        return NULL;
    }
    return Py_BuildValue("y#N", (const char *)words, (Py_ssize_t)sizeof words, entries);
}

static const char *item_at(const Py_buffer *buffer, Py_ssize_t position) {
    const char *item = buffer->buf;
    for (int axis = buffer->ndim - 1; axis >= 0; position /= buffer->shape[axis--])
        item += position % buffer->shape[axis] * buffer->strides[axis];
    return item;
}

static uint64_t digest_strided(const Py_buffer *buffer, const char *start, int axis, uint64_t state) {
    Py_ssize_t length = buffer->shape[axis], stride = buffer->strides[axis];
    size_t size = (size_t)buffer->itemsize;
    int is_last = axis == buffer->ndim - 1;
    if (is_last && stride == buffer->itemsize) return digest_step(state, digest_bytes(start, (size_t)length * size));
    for (; length--; start += stride)
        state = is_last ? digest_step(state, digest_bytes(start, size)) : digest_strided(buffer, start, axis + 1, state);
    return state;
}

/* of_buffer(buffer, items) -> a checksum of its shape, and of that many items from all over it, or with 0 of all

   The memory is asked for each time, since an array may have been resized. */
static PyObject *of_buffer_method(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    Py_buffer buffer;
    if (!check_argument_count(count, 2)) return NULL;
    Py_ssize_t items = PyLong_AsSsize_t(args[1]);
    if (PyErr_Occurred() || PyObject_GetBuffer(args[0], &buffer, PyBUF_STRIDES)) return NULL;
    uint64_t state = (uint64_t)buffer.itemsize << 1 | PyBuffer_IsContiguous(&buffer, 'C'); /* A transpose counts. */
    for (int axis = 0; buffer.shape && axis < buffer.ndim; axis++)
        state = digest_step(state, (uint64_t)buffer.shape[axis]);
    if (items > 1 && buffer.len && buffer.strides) {
        Py_ssize_t last = buffer.len / buffer.itemsize - 1;
        size_t size = buffer.itemsize < 256 ? (size_t)buffer.itemsize : 256;
        for (Py_ssize_t at = 0; at < items; at++)
            state = digest_step(state, digest_bytes(item_at(&buffer, last * at / (items - 1)), size));
    } else if (PyBuffer_IsContiguous(&buffer, 'A')) {
        state = digest_step(state, digest_bytes(buffer.buf, (size_t)buffer.len));
    } else {
        state = digest_strided(&buffer, buffer.buf, 0, state);
    }
    PyBuffer_Release(&buffer);
    return PyLong_FromUnsignedLongLong(state);
}

PyMethodDef checksums_methods[] = {
    FAST_METHOD(of_value), FAST_METHOD(sample), FAST_METHOD(of_buffer), {NULL, NULL, 0, NULL},
};
