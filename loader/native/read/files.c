/* Opens files under the same rule as `Roots` in roots.py: the real path must be inside a root. */
#include "read.h"

#include <fcntl.h>
#include <limits.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static bool is_inside(Roots roots, const char *real_path) {
    for (Py_ssize_t index = 0; index < roots.count; index++)
        if (!strncmp(real_path, roots.prefixes[index], strlen(roots.prefixes[index]))) return true;
    return false;
}

/* Fails if any part of the path is a symlink, and on kernels before Linux 5.6. */
static int open_without_symlinks(const char *path, int flags) {
#ifdef SYS_openat2
    /* Merely opening a device or a FIFO has effects, so look first. */
    struct stat status;
    if (!(flags & O_PATH) && (lstat(path, &status) || !S_ISREG(status.st_mode))) return -1;
    enum { NO_SYMLINKS = 0x04 };
    struct {
        uint64_t flags, mode, resolve;
    } how = {(uint64_t)flags, 0, NO_SYMLINKS};
    return (int)syscall(SYS_openat2, AT_FDCWD, path, &how, sizeof how);
#else
    return -1;
#endif
}

/* Asks where an O_PATH descriptor leads before opening it, so a swapped symlink changes nothing. */
static int open_through_symlinks(Roots roots, const char *path, int flags) {
    int path_fd = open(path, O_PATH | O_CLOEXEC), fd = -1;
    if (path_fd < 0) return -1;
    char link[32], real_path[PATH_MAX];
    snprintf(link, sizeof link, "/proc/self/fd/%d", path_fd);
    ssize_t size = readlink(link, real_path, sizeof real_path - 1);
    if (size > 0) {
        real_path[size] = '\0';
        struct stat status;
        if (is_inside(roots, real_path) &&
            (flags & O_PATH || (!fstat(path_fd, &status) && S_ISREG(status.st_mode))))
            fd = open(link, flags);
    }
    close(path_fd);
    return fd;
}

int open_inside(Roots roots, const char *path, int flags) {
    flags |= O_CLOEXEC;
    if (path[0] != '/') return -1;
    if (is_inside(roots, "/")) return open(path, flags);
    if (strstr(path, "/..")) return -1;
    /* A path with neither ".." nor symlinks is its own real path. */
    int fd = is_inside(roots, path) ? open_without_symlinks(path, flags) : -1;
    return fd >= 0 ? fd : open_through_symlinks(roots, path, flags);
}

bool read_exactly(int fd, uint8_t *to, size_t size, int64_t offset) {
    for (size_t done = 0; done < size;) {
        ssize_t more = pread(fd, to + done, size - done, (off_t)((uint64_t)offset + done));
        if (more <= 0) return false;
        done += (size_t)more;
    }
    return true;
}
