/* A batch's byte strings, from a list or from the class `Blobs` in blobs.py. */
#ifndef FEEDLINE_BLOBS_H
#define FEEDLINE_BLOBS_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "../headers/headers.h"

/* A row of `Blobs.slices`. A negative start stands for None. */
typedef struct {
    int64_t start, size;
} Slice;

typedef struct {
    Py_ssize_t count, view_count;
    Bytes *rows;      /* a row that is None has no data */
    Py_buffer *views; /* keep the rows' memory alive while the GIL is released */
} Blobs;

static inline bool allocate_blobs(Blobs *blobs, Py_ssize_t count, Py_ssize_t views) {
    blobs->count = count;
    blobs->rows = PyMem_Calloc(count, sizeof(Bytes));
    blobs->views = PyMem_Calloc(views, sizeof(Py_buffer));
    return (blobs->rows && blobs->views) || PyErr_NoMemory();
}

static inline bool hold_bytes(Blobs *blobs, PyObject *object, Bytes *bytes) {
    Py_buffer *view = &blobs->views[blobs->view_count];
    if (PyObject_GetBuffer(object, view, PyBUF_SIMPLE)) return false;
    *bytes = (Bytes){view->buf, (size_t)view->len};
    blobs->view_count++;
    return true;
}

static inline bool open_items(PyObject *tuple, Blobs *blobs) {
    bool ok = allocate_blobs(blobs, PyTuple_GET_SIZE(tuple), PyTuple_GET_SIZE(tuple));
    for (Py_ssize_t row = 0; ok && row < blobs->count; row++) {
        PyObject *item = PyTuple_GET_ITEM(tuple, row);
        ok = item == Py_None || hold_bytes(blobs, item, &blobs->rows[row]);
    }
    return ok;
}

static inline bool open_slices(PyObject *buffer, PyObject *slices, Blobs *blobs) {
    Py_buffer table;
    if (PyObject_GetBuffer(slices, &table, PyBUF_SIMPLE)) return false;
    Bytes whole;
    bool ok = allocate_blobs(blobs, table.len / sizeof(Slice), 1) &&
              hold_bytes(blobs, buffer, &whole);
    for (Py_ssize_t row = 0; ok && row < blobs->count; row++) {
        Slice slice;
        memcpy(&slice, (char *)table.buf + row * sizeof slice, sizeof slice);
        if (slice.start < 0) continue;
        if (slice.size >= 0 && slice.size <= (int64_t)whole.size - slice.start)
            blobs->rows[row] = (Bytes){whole.data + slice.start, (size_t)slice.size};
        else
            ok = PyErr_Format(PyExc_ValueError, "row %zd lies outside its buffer", row);
    }
    PyBuffer_Release(&table);
    return ok;
}

/* `blobs` must start as zeros, and must be closed even if this fails. */
static inline bool open_blobs(PyObject *object, Blobs *blobs) {
    if (PyList_Check(object) || PyTuple_Check(object)) {
        PyObject *tuple = PySequence_Tuple(object);
        const bool ok = tuple && open_items(tuple, blobs);
        Py_XDECREF(tuple);
        return ok;
    }
    if (!PyObject_HasAttrString(object, "slices"))
        return PyErr_Format(PyExc_TypeError, "expected a list or Blobs, not %s",
                            Py_TYPE(object)->tp_name);
    PyObject *slices = PyObject_GetAttrString(object, "slices");
    PyObject *buffer = slices ? PyObject_GetAttrString(object, "buffer") : NULL;
    const bool ok = buffer && open_slices(buffer, slices, blobs);
    Py_XDECREF(buffer);
    Py_XDECREF(slices);
    return ok;
}

static inline void close_blobs(Blobs *blobs) {
    while (blobs->view_count) PyBuffer_Release(&blobs->views[--blobs->view_count]);
    PyMem_Free(blobs->views);
    PyMem_Free(blobs->rows);
}

#endif
