/* The module feedline_loader.images._splice, whose interface is described in _splice.pyi.
 * Each function takes a list of files, and releases the GIL once for all of them. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "splice.h"

typedef struct {
    Py_ssize_t count;
    Py_buffer *views; /* keep the files' memory alive while the GIL is released */
    Workspace *work;
} Files;

static bool open_files(PyObject *list, Files *files) {
    *files = (Files){0, PyMem_Calloc(PyList_GET_SIZE(list) + 1, sizeof(Py_buffer)), NULL};
    if (!files->views) return PyErr_NoMemory();
    for (; files->count < PyList_GET_SIZE(list); files->count++) {
        PyObject *file = PyList_GET_ITEM(list, files->count);
        if (PyObject_GetBuffer(file, &files->views[files->count], PyBUF_SIMPLE)) return false;
    }
    return true;
}

static bool add_workspace(Files *files) {
    if (!(files->work = PyMem_Malloc(sizeof(Workspace)))) return PyErr_NoMemory();
    init_workspace(files->work);
    return true;
}

static Bytes file_at(const Files *files, Py_ssize_t row) {
    return (Bytes){files->views[row].buf, (size_t)files->views[row].len};
}

/* Returns `result`, or releases it and returns NULL if an exception is set. */
static PyObject *close_files(Files *files, PyObject *result) {
    while (files->count) PyBuffer_Release(&files->views[--files->count]);
    if (files->work) free(files->work->bits);
    PyMem_Free(files->work);
    PyMem_Free(files->views);
    if (PyErr_Occurred()) Py_CLEAR(result);
    return result;
}

static bool has_rows(const Py_buffer *array, const char *name, Py_ssize_t rows, size_t row_bytes) {
    if (array->len == rows * (Py_ssize_t)row_bytes) return true;
    return PyErr_Format(PyExc_ValueError, "%s must have %zd rows of %zu bytes", name, rows,
                        row_bytes);
}

static PyObject *call_digest(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *list;
    unsigned long long seed;
    if (!PyArg_ParseTuple(args, "O!K:digest", &PyList_Type, &list, &seed)) return NULL;
    Files files;
    PyObject *digests = NULL;
    if (open_files(list, &files) &&
        (digests = PyBytes_FromStringAndSize(NULL, files.count * sizeof(Digest)))) {
        Digest *output = (Digest *)PyBytes_AS_STRING(digests);
        PyThreadState *thread = PyEval_SaveThread();
        for (Py_ssize_t row = 0; row < files.count; row++)
            output[row] = digest_of(file_at(&files, row), seed);
        PyEval_RestoreThread(thread);
    }
    return close_files(&files, digests);
}

static Outcome load_or_scan(Workspace *work, Bytes file, Store *store, bool may_scan,
                            EntryPoint *points) {
    Jpeg jpeg;
    Outcome outcome = parse_jpeg(file, false, &jpeg);
    if (outcome != INTACT) return outcome;
    const size_t count = entry_point_count(file.size);
    Digest key = {0};
    Lookup lookup = ON_DISK;
    if (count && store->buckets) {
        key = digest_of(file, store->seed);
        if ((lookup = load_entry_points(store, key, points, count)) == FOUND) return INTACT;
    }
    if (count && !may_scan) return NOT_SCANNED;
    outcome = scan_jpeg(work, &jpeg, points, count);
    if (outcome == INTACT && lookup == MISSING) save_entry_points(store, key, points, count);
    return outcome;
}

/* A list with an uninitialized bytes object for each file's entry points. */
static PyObject *new_entry_points(const Files *files) {
    PyObject *list = PyList_New(files->count);
    for (Py_ssize_t row = 0; list && row < files->count; row++) {
        size_t size = entry_point_count(file_at(files, row).size) * sizeof(EntryPoint);
        PyObject *points = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)size);
        PyList_SET_ITEM(list, row, points);
        if (!points) Py_CLEAR(list);
    }
    return list;
}

static PyObject *call_scan(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *list, *points = NULL;
    Py_buffer outcomes;
    Store store = {0};
    int may_scan;
    if (!PyArg_ParseTuple(args, "O!w*(iiKKK)p:scan", &PyList_Type, &list, &outcomes, &store.fd,
                          &store.append_fd, &store.seed, &store.buckets, &store.max_bytes,
                          &may_scan))
        return NULL;
    Files files;
    if (open_files(list, &files) && add_workspace(&files) &&
        has_rows(&outcomes, "outcomes", files.count, 1) && (points = new_entry_points(&files))) {
        uint8_t *outcome = outcomes.buf;
        PyThreadState *thread = PyEval_SaveThread();
        for (Py_ssize_t row = 0; row < files.count; row++) {
            EntryPoint *output = (EntryPoint *)PyBytes_AS_STRING(PyList_GET_ITEM(points, row));
            outcome[row] = load_or_scan(files.work, file_at(&files, row), &store, may_scan, output);
        }
        PyEval_RestoreThread(thread);
        for (Py_ssize_t row = 0; row < files.count; row++) {
            if (outcome[row] == OUT_OF_MEMORY) PyErr_NoMemory();
            if (outcome[row] != INTACT) PyList_SetItem(points, row, Py_NewRef(Py_None));
        }
    }
    PyBuffer_Release(&outcomes);
    return close_files(&files, points ? Py_BuildValue("Ni", points, store.error) : NULL);
}

typedef struct {
    PyObject *points, *output; /* `output` is NULL if the file has no entry points */
    size_t size;
} Row;

static bool prepare_row(PyObject *points, Bytes file, Row *row) {
    if (points == Py_None) return true;
    const size_t size = entry_point_count(file.size) * sizeof(EntryPoint);
    if (!PyBytes_Check(points) || (size_t)PyBytes_GET_SIZE(points) != size)
        return PyErr_Format(PyExc_ValueError, "the entry points are not those of their file");
    row->points = Py_NewRef(points);
    if (size) row->output = PyByteArray_FromStringAndSize(NULL, file.size + EXTRA_OUTPUT_BYTES);
    return !PyErr_Occurred();
}

static void splice_row(Workspace *work, Bytes file, bool exif, const int64_t *window, int64_t *kept,
                       Row *row) {
    Jpeg jpeg;
    if (!row->output || parse_jpeg(file, exif, &jpeg) != INTACT) return;
    int64_t rectangle[4];
    row->size = splice_jpeg(work, &jpeg, (EntryPoint *)PyBytes_AS_STRING(row->points), window,
                            rectangle, (uint8_t *)PyByteArray_AS_STRING(row->output),
                            PyByteArray_GET_SIZE(row->output));
    if (row->size) memcpy(kept, rectangle, sizeof rectangle);
}

static PyObject *splice_all(Files *files, PyObject *list, PyObject *points, bool exif,
                            const int64_t *windows, int64_t *kept) {
    if (PyList_GET_SIZE(points) != files->count)
        return PyErr_Format(PyExc_ValueError, "each file needs its entry points or None");
    Row *rows = PyMem_Calloc(files->count + 1, sizeof(Row));
    if (!rows) return PyErr_NoMemory();
    PyObject *results = PyList_GetSlice(list, 0, files->count);
    bool ok = results;
    for (Py_ssize_t i = 0; ok && i < files->count; i++)
        ok = prepare_row(PyList_GET_ITEM(points, i), file_at(files, i), &rows[i]);
    if (ok) {
        PyThreadState *thread = PyEval_SaveThread();
        for (Py_ssize_t i = 0; i < files->count; i++)
            splice_row(files->work, file_at(files, i), exif, windows + 4 * i, kept + 4 * i,
                       &rows[i]);
        PyEval_RestoreThread(thread);
    }
    for (Py_ssize_t i = 0; i < files->count; i++) {
        if (rows[i].size && !PyByteArray_Resize(rows[i].output, (Py_ssize_t)rows[i].size))
            PyList_SetItem(results, i, Py_NewRef(rows[i].output));
        Py_XDECREF(rows[i].output);
        Py_XDECREF(rows[i].points);
    }
    PyMem_Free(rows);
    return results;
}

static PyObject *call_splice(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *list, *points, *results = NULL;
    Py_buffer windows, kept;
    int exif;
    if (!PyArg_ParseTuple(args, "O!O!y*pw*:splice", &PyList_Type, &list, &PyList_Type, &points,
                          &windows, &exif, &kept))
        return NULL;
    Files files;
    if (open_files(list, &files) && add_workspace(&files) &&
        has_rows(&windows, "windows", files.count, 4 * sizeof(int64_t)) &&
        has_rows(&kept, "kept", files.count, 4 * sizeof(int64_t)))
        results = splice_all(&files, list, points, exif, windows.buf, kept.buf);
    PyBuffer_Release(&kept);
    PyBuffer_Release(&windows);
    return close_files(&files, results);
}

static PyMethodDef methods[] = {
    {"digest", call_digest, METH_VARARGS, "Hash each file."},
    {"scan", call_scan, METH_VARARGS, "Check each JPEG's coded data, and find its entry points."},
    {"splice", call_splice, METH_VARARGS, "Cut each JPEG down to a window, without decoding it."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "_splice",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__splice(void) { return PyModuleDef_Init(&definition); }
