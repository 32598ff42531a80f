/* Colour changes on one image. The Python interface is described in _kernel.pyi. */
#ifndef FEEDLINE_COLOUR_H
#define FEEDLINE_COLOUR_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "kernel.h"

#pragma GCC visibility push(hidden)

typedef enum { BLACK, GREY, MEAN_GREY } Base;

/* Two contiguous images of one shape that do not overlap. */
typedef struct {
    const uint8_t *source;
    uint8_t *output;
    ptrdiff_t height, width;
    int channels;
} Pair;

void blend_image(Pair pair, Base base, float factor);
void turn_image_hue(Pair pair, float turn);
/* `weights` has radius + 1 values. False when memory runs out. */
bool blur_image(Pair pair, const float *weights, ptrdiff_t radius);

PyObject *call_blend(PyObject *module, PyObject *args);
PyObject *call_turn_hue(PyObject *module, PyObject *args);
PyObject *call_blur(PyObject *module, PyObject *args);

#pragma GCC visibility pop

#endif
