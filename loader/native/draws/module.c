/* Random values and crop sizes, each in one call. NumPy needs dozens, for the same values. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

/* `feedline_protocol.keyed.mix`: the output at `counter` of the SplitMix64 stream of `key`. */
static uint64_t mix(uint64_t key, uint64_t counter) {
    uint64_t word = key + (counter + 1) * 0x9E3779B97F4A7C15u;
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9u;
    word = (word ^ word >> 27) * 0x94D049BB133111EBu;
    return word ^ word >> 31;
}

static PyObject *fill(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer output, epochs, positions;
    unsigned long long key, first;
    int as_floats;
    if (!PyArg_ParseTuple(args, "w*Ky*y*Kp", &output, &key, &epochs, &positions, &first, &as_floats))
        return NULL;
    const Py_ssize_t rows = positions.len / 8, count = rows ? output.len / 8 / rows : 0;
    const bool fits = epochs.len == positions.len && output.len == 8 * rows * count;
    for (Py_ssize_t row = 0; fits && row < rows; row++) {
        const uint64_t stream =
            mix(mix(key, ((uint64_t *)epochs.buf)[row]), ((uint64_t *)positions.buf)[row]);
        for (Py_ssize_t index = 0; index < count; index++) {
            const uint64_t word = mix(stream, first + (uint64_t)index);
            if (as_floats)
                ((double *)output.buf)[row * count + index] = (double)(word >> 11) * 0x1p-53;
            else
                ((uint64_t *)output.buf)[row * count + index] = word;
        }
    }
    PyBuffer_Release(&output);
    PyBuffer_Release(&epochs);
    PyBuffer_Release(&positions);
    return fits ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "the arrays' sizes differ");
}

/* Every operation here is rounded exactly, so the sizes equal NumPy's on any processor. */
static void fit_size(int64_t *size, const int64_t *image, const double *shares,
                     const double *aspects, Py_ssize_t count) {
    size[0] = size[1] = 0;
    for (Py_ssize_t index = 0; index < count && !size[0]; index++) {
        const double area = (double)image[0] * (double)image[1] * shares[index];
        const double height = rint(sqrt(area / aspects[index]));
        const double width = rint(sqrt(area * aspects[index]));
        if (height > 0 && width > 0 && height <= image[0] && width <= image[1])
            size[0] = (int64_t)height, size[1] = (int64_t)width;
    }
}

static PyObject *fit_sizes(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer output, images, shares, aspects;
    if (!PyArg_ParseTuple(args, "w*y*y*y*", &output, &images, &shares, &aspects)) return NULL;
    const Py_ssize_t rows = images.len / 16, count = rows ? shares.len / 8 / rows : 0;
    const bool fits = output.len == images.len && aspects.len == shares.len;
    for (Py_ssize_t row = 0; fits && row < rows; row++)
        fit_size((int64_t *)output.buf + 2 * row, (int64_t *)images.buf + 2 * row,
                 (double *)shares.buf + count * row, (double *)aspects.buf + count * row, count);
    PyBuffer_Release(&output);
    PyBuffer_Release(&images);
    PyBuffer_Release(&shares);
    PyBuffer_Release(&aspects);
    return fits ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "the arrays' sizes differ");
}

/* _draws.pyi documents these. */
static PyMethodDef methods[] = {
    {"fill", fill, METH_VARARGS, NULL},
    {"fit_sizes", fit_sizes, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_draws", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__draws(void) { return PyModule_Create(&definition); }
