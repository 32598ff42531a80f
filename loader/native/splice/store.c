/* Reading and writing the file of entry points. entry_point_store.py describes its format. */
#define _GNU_SOURCE /* preadv2 */
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/uio.h>
#include <unistd.h>

#include "splice.h"

enum { HEADER_BYTES = 64, SLOTS_PER_BUCKET = 8, OFFSET_BITS = 40 };

/* A record is appended, and then its offset is asked for. No other append may come between. */
static pthread_mutex_t append_lock = PTHREAD_MUTEX_INITIALIZER;

typedef struct {
    off_t position;  /* where the slot is in the file */
    uint64_t record; /* where the key's record is, or 0 if the slot is not the key's */
} Slot;

/* The slot that has the key's tag. Failing that, an empty slot, or else a slot to overwrite. */
static Slot find_slot(const Store *store, Digest key) {
    uint64_t slots[SLOTS_PER_BUCKET];
    const off_t bucket = HEADER_BYTES + key.low % store->buckets * sizeof slots;
    size_t chosen = key.high % SLOTS_PER_BUCKET;
    if (pread(store->fd, slots, sizeof slots, bucket) == sizeof slots) {
        for (size_t i = 0; i < SLOTS_PER_BUCKET; i++) {
            if (slots[i] && slots[i] >> OFFSET_BITS == key.high >> OFFSET_BITS)
                return (Slot){bucket + i * sizeof *slots, slots[i] % (1ull << OFFSET_BITS)};
            if (!slots[i] && slots[chosen]) chosen = i;
        }
    }
    return (Slot){bucket + chosen * sizeof *slots, 0};
}

/* Covers the key too, so another file's record fails the check. */
static uint64_t checksum_of(Digest key, const EntryPoint *points, size_t count) {
    return digest_of((Bytes){(const uint8_t *)points, count * sizeof *points}, key.low).high ^
           key.high;
}

static ssize_t read_if_cached(int fd, const struct iovec parts[2], off_t offset) {
#ifdef RWF_NOWAIT
    ssize_t size = preadv2(fd, parts, 2, offset, RWF_NOWAIT);
    if (size >= 0 || errno == EAGAIN) return size; /* Not every file system has this flag. */
#endif
    return preadv(fd, parts, 2, offset);
}

typedef enum { FOUND, MISSING, ON_DISK } Lookup;

/* Does not wait for a record that is not in the page cache, since scanning again is faster. */
static Lookup load_entry_points(const Store *store, Digest key, EntryPoint *points, size_t count) {
    const uint64_t record = find_slot(store, key).record;
    if (!record) return MISSING;
    uint64_t checksum;
    const struct iovec parts[] = {{&checksum, sizeof checksum}, {points, count * sizeof *points}};
    const size_t size = parts[0].iov_len + parts[1].iov_len;
    if (read_if_cached(store->fd, parts, record) == (ssize_t)size)
        return checksum == checksum_of(key, points, count) ? FOUND : MISSING;
    if ((off_t)(record + size) > lseek(store->fd, 0, SEEK_END)) return MISSING;
    posix_fadvise(store->fd, record, size, POSIX_FADV_WILLNEED);
    return ON_DISK;
}

static void save_entry_points(Store *store, Digest key, const EntryPoint *points, size_t count) {
    uint64_t checksum = checksum_of(key, points, count);
    const struct iovec parts[] = {{&checksum, sizeof checksum},
                                  {(void *)points, count * sizeof *points}};
    const ssize_t size = parts[0].iov_len + parts[1].iov_len;

    pthread_mutex_lock(&append_lock);
    const bool fits = (uint64_t)lseek(store->fd, 0, SEEK_END) + size <= store->max_bytes;
    errno = ENOSPC; /* A short write sets no error. */
    const bool is_written = fits && writev(store->append_fd, parts, 2) == size;
    const uint64_t record = is_written ? lseek(store->append_fd, 0, SEEK_CUR) - size : 0;
    pthread_mutex_unlock(&append_lock);

    const uint64_t slot = key.high >> OFFSET_BITS << OFFSET_BITS | record;
    if (fits && (!is_written ||
                 pwrite(store->fd, &slot, sizeof slot, find_slot(store, key).position) < 0))
        store->error = errno;
}

Outcome load_or_scan(Workspace *work, Bytes file, Store *store, bool may_scan, EntryPoint *points) {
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
