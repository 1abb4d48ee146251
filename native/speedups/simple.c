/* A fast encoding for messages of a few built-in values, arrays and tensors, on which pickle would spend more time than
   the rest of a call. A value that it cannot keep exactly is left to pickle. _transport/simple.py supplies the types.

   A value is a tag byte and a 64-bit word, which is its content, its length or the number of its dtype. The elements of
   a large array or tensor are left out, and travel as a buffer beside the message. */
#include "module.h"

#define MAX_VALUES 256
#define MAX_DEPTH 8
#define MAX_AXES 8

/* Every tag differs from the byte with which a pickle begins, so the first byte tells the two encodings apart. */
enum tag { NONE, BOOL, INT, FLOAT, TEXT, BYTES, TUPLE, LIST, DICT, SCALAR, ARRAY, TENSOR, IN_BUFFER = 32 };
enum type { NDARRAY, DTYPES, SCALAR_TYPES, DTYPE_NAME, DESCRIBE_TENSOR, MAKE_TENSOR, TYPES };

struct writer {
    PyObject *const *types;
    bool with_arrays;
    PyObject *buffers; /* a list, or NULL */
    char *bytes;
    size_t size;
    int values, mutables;
    PyObject *seen[MAX_VALUES];
};

struct reader {
    PyObject *const *types;
    const char *at, *end;
    PyObject *buffers; /* a list, or NULL */
    Py_ssize_t buffers_used;
};

static bool put(struct writer *writer, const void *bytes, size_t size) {
    if (size > MAX_INLINE_BYTES - writer->size) return false;
    if (size) memcpy(writer->bytes + writer->size, bytes, size);
    writer->size += size;
    return true;
}

static bool put_head(struct writer *writer, char tag, int64_t word) {
    return put(writer, &tag, 1) && put(writer, &word, sizeof word);
}

/* A mutable object that a message holds twice must arrive as one object, which only pickle can do. */
static bool is_first_occurrence(struct writer *writer, PyObject *thing) {
    for (int at = 0; at < writer->mutables; at++)
        if (writer->seen[at] == thing) return false;
    writer->seen[writer->mutables++] = thing;
    return true;
}

/* Compares by identity: dtypes that are equal may differ in their metadata or their scalar type. */
static Py_ssize_t index_in(PyObject *table, void *thing) {
    for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(table); at++)
        if (PyTuple_GET_ITEM(table, at) == thing) return at;
    return -1;
}

static bool put_aside(struct writer *writer, PyObject *owner, const Py_buffer *view) {
    if (!writer->buffers || PyList_GET_SIZE(writer->buffers) >= MAX_BUFFERS) return false;
    PyObject *entry = Py_BuildValue("Onn", owner, (Py_ssize_t)view->buf, view->len);
    bool done = entry && PyList_Append(writer->buffers, entry) == 0;
    Py_XDECREF(entry);
    return done;
}

static bool put_elements(struct writer *writer, char tag, Py_ssize_t dtype, PyObject *owner, const Py_buffer *view) {
    char axes = (char)view->ndim;
    bool is_large = view->len >= MAX_INLINE_BYTES;
    return view->ndim <= MAX_AXES && put_head(writer, is_large ? tag | IN_BUFFER : tag, dtype) &&
           put(writer, &axes, 1) && put(writer, view->shape, (size_t)view->ndim * sizeof *view->shape) &&
           (is_large ? put_aside(writer, owner, view) : put(writer, view->buf, (size_t)view->len));
}

static bool put_buffer(struct writer *writer, char tag, Py_ssize_t dtype, PyObject *thing) {
    Py_buffer view;
    if (dtype < 0 || PyObject_GetBuffer(thing, &view, PyBUF_STRIDES)) return false;
    bool done = PyBuffer_IsContiguous(&view, 'C') && put_elements(writer, tag, dtype, thing, &view);
    PyBuffer_Release(&view);
    return done;
}

static bool put_array(struct writer *writer, PyObject *array) {
    PyObject *dtype = PyObject_GetAttr(array, writer->types[DTYPE_NAME]);
    Py_ssize_t number = index_in(writer->types[DTYPES], dtype);
    Py_XDECREF(dtype);
    return put_buffer(writer, ARRAY, number, array);
}

static bool put_tensor(struct writer *writer, PyObject *tensor) {
    PyObject *description = PyObject_CallOneArg(writer->types[DESCRIBE_TENSOR], tensor), *dtype, *shape;
    Py_ssize_t lengths[MAX_AXES], address, number;
    Py_buffer view = {.shape = lengths};
    bool done = description && PyTuple_Check(description) &&
                PyArg_ParseTuple(description, "OO!nn", &dtype, &PyTuple_Type, &shape, &address, &view.len) &&
                PyTuple_GET_SIZE(shape) <= MAX_AXES && (number = index_in(writer->types[DTYPES], dtype)) >= 0;
    if (done) {
        view.buf = (void *)address;
        for (; view.ndim < PyTuple_GET_SIZE(shape); view.ndim++)
            lengths[view.ndim] = PyLong_AsSsize_t(PyTuple_GET_ITEM(shape, view.ndim));
        done = !PyErr_Occurred() && put_elements(writer, TENSOR, number, tensor, &view);
    }
    Py_XDECREF(description);
    return done;
}

static bool put_value(struct writer *writer, PyObject *value, int depth);

/* Steals the reference to `copy`, a container that no other thread can change meanwhile. */
static bool put_items(struct writer *writer, char tag, PyObject *copy, int depth) {
    if (!copy) return false;
    Py_ssize_t count = tag == DICT ? PyDict_GET_SIZE(copy) : PyTuple_GET_SIZE(copy);
    bool done = depth < MAX_DEPTH && put_head(writer, tag, count);
    PyObject *key, *value;
    for (Py_ssize_t at = 0; done && (tag == DICT ? PyDict_Next(copy, &at, &key, &value) : at < count);)
        done = tag == DICT ? put_value(writer, key, depth + 1) && put_value(writer, value, depth + 1)
                           : put_value(writer, PyTuple_GET_ITEM(copy, at++), depth + 1);
    Py_DECREF(copy);
    return done;
}

static bool put_value(struct writer *writer, PyObject *value, int depth) {
    if (writer->values++ == MAX_VALUES) return false;
    PyTypeObject *type = Py_TYPE(value);
    if (value == Py_None) return put_head(writer, NONE, 0);
    if (type == &PyBool_Type) return put_head(writer, BOOL, value == Py_True);
    if (type == &PyLong_Type) {
        int overflow;
        int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
        return !overflow && put_head(writer, INT, number);
    }
    if (type == &PyFloat_Type) {
        union { double number; int64_t word; } bits = {PyFloat_AS_DOUBLE(value)};
        return put_head(writer, FLOAT, bits.word);
    }
    if (type == &PyUnicode_Type) {
        Py_ssize_t size;
        if (PyUnicode_GET_LENGTH(value) >= MAX_INLINE_BYTES) return false;
        const char *text = PyUnicode_AsUTF8AndSize(value, &size);
        return text && put_head(writer, TEXT, size) && put(writer, text, (size_t)size);
    }
    if (type == &PyBytes_Type)
        return put_head(writer, BYTES, PyBytes_GET_SIZE(value)) &&
               put(writer, PyBytes_AS_STRING(value), (size_t)PyBytes_GET_SIZE(value));
    if (type == &PyTuple_Type) return put_items(writer, TUPLE, Py_NewRef(value), depth);
    Py_ssize_t dtype = index_in(writer->types[SCALAR_TYPES], type);
    if (dtype >= 0) return put_buffer(writer, SCALAR, dtype, value);
    if (!is_first_occurrence(writer, value)) return false;
    if (type == &PyList_Type)
        return PyList_GET_SIZE(value) < MAX_VALUES && put_items(writer, LIST, PyList_AsTuple(value), depth);
    if (type == &PyDict_Type)
        return PyDict_GET_SIZE(value) < MAX_VALUES && put_items(writer, DICT, PyDict_Copy(value), depth);
    if ((PyObject *)type == writer->types[NDARRAY]) return writer->with_arrays && put_array(writer, value);
    return put_tensor(writer, value);
}

static PyObject *const *types_in(PyObject *tuple) {
    if (PyTuple_Check(tuple) && PyTuple_GET_SIZE(tuple) == TYPES && PyTuple_Check(PyTuple_GET_ITEM(tuple, DTYPES)) &&
        PyTuple_Check(PyTuple_GET_ITEM(tuple, SCALAR_TYPES)))
        return PySequence_Fast_ITEMS(tuple);
    PyErr_Format(PyExc_TypeError, "takes the tuple of types from _transport/simple.py");
    return NULL;
}

Py_ssize_t simple_write(PyObject *value, PyObject *types, bool with_arrays, PyObject *scratch, PyObject *buffers) {
    struct writer writer;
    if (!(writer.types = types_in(types))) return -1;
    if (!PyByteArray_Check(scratch) || PyByteArray_GET_SIZE(scratch) < MAX_INLINE_BYTES) {
        PyErr_Format(PyExc_TypeError, "takes a bytearray of at least %d bytes", MAX_INLINE_BYTES);
        return -1;
    }
    writer.with_arrays = with_arrays;
    writer.buffers = PyList_Check(buffers) ? buffers : NULL;
    writer.bytes = PyByteArray_AS_STRING(scratch);
    writer.size = writer.values = writer.mutables = 0;
    if (put_value(&writer, value, 0)) return (Py_ssize_t)writer.size;
    /* Text with a lone surrogate is for pickle. Any other error may be a signal handler's, and must not be lost. */
    if (PyErr_ExceptionMatches(PyExc_UnicodeEncodeError)) PyErr_Clear();
    return PyErr_Occurred() || (writer.buffers && PyList_SetSlice(buffers, 0, PY_SSIZE_T_MAX, NULL)) ? -1 : 0;
}

/* pack(value, types, with_arrays, scratch, buffers) -> bytes, or None if it is not simple
   `buffers` is an empty list, which gets the (owner, address, size) of each large buffer, or None to allow none. */
static PyObject *pack_method(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (!check_argument_count(count, 5)) return NULL;
    Py_ssize_t size = simple_write(args[0], args[1], args[2] == Py_True, args[3], args[4]);
    if (size <= 0) return size ? NULL : Py_NewRef(Py_None);
    return PyBytes_FromStringAndSize(PyByteArray_AS_STRING(args[3]), size);
}

static PyObject *malformed(void) { return PyErr_Format(PyExc_ValueError, "the message is cut off or makes no sense"); }

static const char *take(struct reader *reader, int64_t size) {
    if (size < 0 || size > reader->end - reader->at) return (const char *)malformed();
    reader->at += size;
    return reader->at - size;
}

static bool take_into(struct reader *reader, void *target, size_t size) {
    const char *bytes = take(reader, (int64_t)size);
    if (bytes) memcpy(target, bytes, size);
    return bytes;
}

static PyObject *take_shape(struct reader *reader, bool in_buffer) {
    Py_ssize_t lengths[MAX_AXES];
    unsigned char axes;
    if (!take_into(reader, &axes, 1) || axes > MAX_AXES || !take_into(reader, lengths, axes * sizeof *lengths))
        return malformed();
    double elements = 1;
    for (int at = 0; at < axes; at++) elements *= (double)lengths[at];
    PyObject *shape = in_buffer || elements <= MAX_INLINE_BYTES ? PyTuple_New(axes) : malformed();
    for (int at = 0; shape && at < axes; at++) {
        PyObject *length = PyLong_FromSsize_t(lengths[at]);
        if (length) PyTuple_SET_ITEM(shape, at, length);
        else Py_CLEAR(shape);
    }
    return shape;
}

static PyObject *take_array(struct reader *reader, int64_t dtype, bool in_buffer) {
    PyObject *dtypes = reader->types[DTYPES], *buffer = NULL;
    if (in_buffer && !(reader->buffers && (buffer = PyList_GetItem(reader->buffers, reader->buffers_used++))))
        return malformed();
    PyObject *shape = dtype >= 0 && dtype < PyTuple_GET_SIZE(dtypes) ? take_shape(reader, in_buffer) : malformed();
    if (!shape) return NULL;
    /* NumPy checks that a buffer is large enough. */
    PyObject *array =
        PyObject_CallFunctionObjArgs(reader->types[NDARRAY], shape, PyTuple_GET_ITEM(dtypes, dtype), buffer, NULL);
    Py_DECREF(shape);
    if (in_buffer) return array;
    Py_buffer view;
    bool filled = false;
    if (array && PyObject_GetBuffer(array, &view, PyBUF_WRITABLE) == 0) {
        filled = take_into(reader, view.buf, (size_t)view.len);
        PyBuffer_Release(&view);
    }
    if (!filled) Py_CLEAR(array);
    return array;
}

static PyObject *take_value(struct reader *reader, int depth);

static PyObject *take_items(struct reader *reader, char tag, int64_t count, int depth) {
    if (count < 0 || count > MAX_VALUES || depth == MAX_DEPTH) return malformed();
    /* A list is appended to, so that it is whole whenever Python code runs. */
    PyObject *items = tag == DICT ? PyDict_New() : PyList_New(0);
    while (items && count--) {
        PyObject *first = take_value(reader, depth + 1);
        PyObject *second = first && tag == DICT ? take_value(reader, depth + 1) : NULL;
        if (!first || (tag == DICT ? !second || PyDict_SetItem(items, first, second) : PyList_Append(items, first)))
            Py_CLEAR(items);
        Py_XDECREF(first);
        Py_XDECREF(second);
    }
    if (items && tag == TUPLE) Py_SETREF(items, PyList_AsTuple(items));
    return items;
}

static PyObject *take_value(struct reader *reader, int depth) {
    union { int64_t word; double number; } head;
    const char *tag = take(reader, 1), *bytes;
    if (!tag || !take_into(reader, &head, sizeof head)) return NULL;
    PyObject *array, *no_axes;
    switch (*tag) {
    case NONE:
        Py_RETURN_NONE;
    case BOOL:
        return PyBool_FromLong(head.word != 0);
    case INT:
        return PyLong_FromLongLong(head.word);
    case FLOAT:
        return PyFloat_FromDouble(head.number);
    case TEXT:
        return (bytes = take(reader, head.word)) ? PyUnicode_DecodeUTF8(bytes, head.word, NULL) : NULL;
    case BYTES:
        return (bytes = take(reader, head.word)) ? PyBytes_FromStringAndSize(bytes, head.word) : NULL;
    case TUPLE:
    case LIST:
    case DICT:
        return take_items(reader, *tag, head.word, depth);
    case ARRAY:
    case ARRAY | IN_BUFFER:
        return take_array(reader, head.word, *tag & IN_BUFFER);
    case SCALAR:
        if (!(no_axes = PyTuple_New(0))) return NULL;
        if ((array = take_array(reader, head.word, false))) Py_SETREF(array, PyObject_GetItem(array, no_axes));
        Py_DECREF(no_axes);
        return array;
    case TENSOR:
    case TENSOR | IN_BUFFER:
        if ((array = take_array(reader, head.word, *tag & IN_BUFFER)))
            Py_SETREF(array, PyObject_CallOneArg(reader->types[MAKE_TENSOR], array));
        return array;
    default:
        return malformed();
    }
}

PyObject *simple_read(const char *bytes, Py_ssize_t size, PyObject *types, PyObject *buffers) {
    struct reader reader = {types_in(types), bytes, bytes + size, PyList_Check(buffers) ? buffers : NULL, 0};
    if (!reader.types) return NULL;
    PyObject *value = take_value(&reader, 0);
    if (!value || reader.at == reader.end) return value;
    Py_DECREF(value);
    return malformed();
}

/* unpack(body, types, a list of the buffers or None) -> the value that pack() encoded */
static PyObject *unpack_method(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    char *bytes;
    Py_ssize_t size;
    if (!check_argument_count(count, 3) || PyBytes_AsStringAndSize(args[0], &bytes, &size)) return NULL;
    return simple_read(bytes, size, args[1], args[2]);
}

PyMethodDef simple_methods[] = {FAST_METHOD(pack), FAST_METHOD(unpack), {NULL, NULL, 0, NULL}};
