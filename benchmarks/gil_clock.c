/* With LD_PRELOAD, adds up the time for which a Python process holds the GIL.
 *
 * CPython signals one condition variable whenever a thread has taken the GIL, and another whenever
 * a thread drops it. It holds the GIL's mutex for both, so the totals need no lock. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

static struct {
    int64_t cpu_ns, wall_ns, holds;
} *totals;
static pthread_cond_t *on_take, *on_drop;
static __thread pthread_cond_t *last_signalled;
static __thread int64_t cpu_at_take, wall_at_take;

static int64_t now(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

int pthread_cond_signal(pthread_cond_t *condition) {
    static int (*real)(pthread_cond_t *);
    /* On x86-64, a lookup without a version may find the function of an older ABI. */
    if (!real && !(real = dlvsym(RTLD_NEXT, "pthread_cond_signal", "GLIBC_2.3.2"))) {
        real = dlsym(RTLD_NEXT, "pthread_cond_signal");
    }
    last_signalled = condition;
    if (condition == on_drop && wall_at_take) {
        totals->wall_ns += now(CLOCK_MONOTONIC) - wall_at_take;
        totals->cpu_ns += now(CLOCK_THREAD_CPUTIME_ID) - cpu_at_take;
        totals->holds++;
    }
    int result = real(condition);
    if (condition == on_take) {
        cpu_at_take = now(CLOCK_THREAD_CPUTIME_ID);
        wall_at_take = now(CLOCK_MONOTONIC);
    }
    return result;
}

/* Keep the totals in the file at `path`. Call this while holding the GIL. Returns 0 on success. */
int start_gil_clock(const char *path) {
    void *(*drop)(void) = dlsym(RTLD_DEFAULT, "PyEval_SaveThread");
    void (*take)(void *) = dlsym(RTLD_DEFAULT, "PyEval_RestoreThread");
    int file = open(path, O_RDWR);
    totals = mmap(NULL, sizeof *totals, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    /* Drop and take the GIL once, to learn the addresses of the two variables. */
    void *thread = drop();
    pthread_cond_t *dropped = last_signalled;
    take(thread);
    if (totals == MAP_FAILED || dropped == last_signalled) {
        return -1;
    }
    on_take = last_signalled;
    on_drop = dropped;
    return 0;
}
