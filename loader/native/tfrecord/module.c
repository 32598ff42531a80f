/* Shortcuts for sound, ordinary records. The Python code handles whatever they decline. */
#include "example.h"
#include "record.h"

static PyObject *read_sound(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer record;
    int handle;
    long long offset;
    unsigned int checksum;
    bool sound;
    if (!PyArg_ParseTuple(args, "w*iLI", &record, &handle, &offset, &checksum)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    sound = read_sound_record(handle, offset, record.buf, record.len, checksum);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&record);
    return PyBool_FromLong(sound);
}

static PyMethodDef methods[] = {
    {"plain_values", plain_values, METH_VARARGS, "A value for each key, or None to decline."},
    {"read_sound", read_sound, METH_VARARGS, "Read and verify a record. False to decline."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    prepare_checksums();
    return prepare_arrays() ? PyModule_Create(&definition) : NULL;
}
