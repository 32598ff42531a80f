/* Looking up a batch's file names in a source's index. */
#include "read.h"

static PyObject *name_of(const Py_buffer *blob, const Py_buffer *offsets, int64_t id) {
    const int64_t *at = offsets->buf;
    if (id < 0 || id >= offsets->len / 8 - 1 || at[id] < 0 || at[id] >= at[id + 1] ||
        at[id + 1] > blob->len)
        return PyErr_Format(PyExc_IndexError, "there is no name number %lld", (long long)id);
    return PyBytes_FromStringAndSize((char *)blob->buf + at[id] + 1, at[id + 1] - at[id] - 1);
}

PyObject *take_names(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer blob, offsets, ids;
    if (!PyArg_ParseTuple(args, "y*y*y*", &blob, &offsets, &ids)) return NULL;
    PyObject *names = PyList_New(ids.len / 8);
    for (Py_ssize_t row = 0; names && row < ids.len / 8; row++) {
        PyObject *name = name_of(&blob, &offsets, ((const int64_t *)ids.buf)[row]);
        PyList_SET_ITEM(names, row, name);
        if (!name) Py_CLEAR(names);
    }
    PyBuffer_Release(&blob);
    PyBuffer_Release(&offsets);
    PyBuffer_Release(&ids);
    return names;
}
