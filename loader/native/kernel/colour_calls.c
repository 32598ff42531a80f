/* Checks the Python arguments of the colour functions, and runs them without the GIL. */
#include "colour.h"

#define REFUSE(message) (PyErr_SetString(PyExc_ValueError, message), false)

enum { MAX_WEIGHTS = 128 };

typedef struct {
    Py_buffer source, output, weights;
    Pair pair;
} Held;

static bool hold(PyObject *array, Py_buffer *view, int flags) {
    return PyObject_GetBuffer(array, view, flags | PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) == 0;
}

static bool has_form(const Py_buffer *view, int ndim, const char *format) {
    return view->ndim == ndim && view->len > 0 && view->format && strcmp(view->format, format) == 0;
}

static bool hold_images(PyObject *source, PyObject *output, Held *held) {
    Py_buffer *from = &held->source, *to = &held->output;
    if (!hold(source, from, 0) || !hold(output, to, PyBUF_WRITABLE)) return false;
    if (!has_form(from, 3, "B") || (from->shape[2] != 1 && from->shape[2] != 3))
        return REFUSE("source must be a non-empty uint8 array [h, w, 1 or 3]");
    if (!has_form(to, 3, "B") || memcmp(from->shape, to->shape, 3 * sizeof *to->shape) != 0)
        return REFUSE("output must be a uint8 array of the source's shape");
    uintptr_t a = (uintptr_t)from->buf, b = (uintptr_t)to->buf;
    if ((a < b ? b - a : a - b) < (uintptr_t)from->len)
        return REFUSE("output must not overlap the source");
    held->pair = (Pair){from->buf, to->buf, from->shape[0], from->shape[1], (int)from->shape[2]};
    return true;
}

static bool hold_weights(PyObject *weights, Held *held, float *values) {
    Py_buffer *view = &held->weights;
    if (!hold(weights, view, 0)) return false;
    if (!has_form(view, 1, "f") || view->shape[0] > MAX_WEIGHTS)
        return REFUSE("weights must be a float32 array of 1 to 128 values");
    memcpy(values, view->buf, view->len);
    for (Py_ssize_t i = 0; i < view->shape[0]; i++)
        if (!(values[i] >= 0 && values[i] <= 1)) return REFUSE("weights must be from 0 to 1");
    return true;
}

static PyObject *release(Held *held, bool ok) {
    PyBuffer_Release(&held->weights);
    PyBuffer_Release(&held->output);
    PyBuffer_Release(&held->source);
    return ok ? Py_NewRef(Py_None) : NULL;
}

PyObject *call_blend(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *source, *output;
    int base;
    float factor;
    if (!PyArg_ParseTuple(args, "OOif:blend", &source, &output, &base, &factor)) return NULL;
    Held held = {0};
    bool ok = hold_images(source, output, &held) &&
              ((base >= BLACK && base <= MEAN_GREY) || REFUSE("base must be 0, 1 or 2")) &&
              ((factor >= 0 && factor <= 255) || REFUSE("factor must be from 0 to 255"));
    if (ok) {
        PyThreadState *thread = PyEval_SaveThread();
        blend_image(held.pair, base, factor);
        PyEval_RestoreThread(thread);
    }
    return release(&held, ok);
}

PyObject *call_turn_hue(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *source, *output;
    float turn;
    if (!PyArg_ParseTuple(args, "OOf:turn_hue", &source, &output, &turn)) return NULL;
    Held held = {0};
    bool ok = hold_images(source, output, &held) &&
              (held.pair.channels == 3 || REFUSE("source must have three channels")) &&
              ((turn >= -0.5f && turn <= 0.5f) || REFUSE("turn must be from -0.5 to 0.5"));
    if (ok) {
        PyThreadState *thread = PyEval_SaveThread();
        turn_image_hue(held.pair, turn);
        PyEval_RestoreThread(thread);
    }
    return release(&held, ok);
}

PyObject *call_blur(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *source, *output, *weights;
    if (!PyArg_ParseTuple(args, "OOO:blur", &source, &output, &weights)) return NULL;
    Held held = {0};
    float values[MAX_WEIGHTS];
    bool ok = hold_images(source, output, &held) && hold_weights(weights, &held, values);
    if (ok) {
        PyThreadState *thread = PyEval_SaveThread();
        ok = blur_image(held.pair, values, held.weights.shape[0] - 1);
        PyEval_RestoreThread(thread);
        if (!ok) PyErr_NoMemory();
    }
    return release(&held, ok);
}
