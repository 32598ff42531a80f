/* The module feedline_loader._counters, whose interface is described in _counters.pyi. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <fcntl.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

static double seconds_on(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static double seconds_waiting_for_core(void) {
    char line[64] = {0};
    const int fd = open("/proc/thread-self/schedstat", O_RDONLY | O_CLOEXEC);
    if (fd < 0) return 0;
    const char *second_number = read(fd, line, sizeof line - 1) > 0 ? strchr(line, ' ') : NULL;
    close(fd);
    return second_number ? 1e-9 * strtoull(second_number, NULL, 10) : 0;
}

static PyObject *thread_counters(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    PyThreadState *thread = PyEval_SaveThread();
    /* Reading this clock often makes Linux switch threads, so the other readings come after it. */
    const double running = seconds_on(CLOCK_THREAD_CPUTIME_ID);
    struct rusage usage;
    getrusage(RUSAGE_THREAD, &usage);
    const double core_wait = seconds_waiting_for_core(), now = seconds_on(CLOCK_MONOTONIC);
    PyEval_RestoreThread(thread);
    return Py_BuildValue("dddll", now, running, core_wait, usage.ru_nvcsw, usage.ru_inblock);
}

static PyMethodDef methods[] = {
    {"thread_counters", thread_counters, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_counters", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__counters(void) { return PyModule_Create(&definition); }
