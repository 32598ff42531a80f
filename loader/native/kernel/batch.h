/* Decoding and resampling a batch's images on several threads. Nothing here uses Python. */
#ifndef FEEDLINE_BATCH_H
#define FEEDLINE_BATCH_H

#include <stdatomic.h>

#include "../splice/splice.h"
#include "kernel.h"

#pragma GCC visibility push(hidden)

typedef struct Queue Queue;

/* NULL if out of memory. */
Queue *new_queue(void);
void free_queue(Queue *queue);
/* Has the queue's threads call `run` `count` times, which is at least once, and waits for them. */
void run_on_threads(Queue *queue, int count, void (*run)(void *), void *argument);
/* Makes one call of `work_until_task` return. Returns false if out of memory. */
bool announce_task(Queue *queue);
/* Runs the queue's functions on this thread, until it is this thread's turn for a task in Python. */
void work_until_task(Queue *queue);

typedef struct {
    const uint8_t *file;
    const void *entry_points; /* NULL unless the scanner found the file intact */
    size_t file_bytes, entry_point_bytes;
    int64_t window[4]; /* top, left, bottom, right */
} JpegCrop;

/* Decodes the part of the crop's window that the axes span into scratch memory. That part becomes
 * the job's source, so the axes then start at 0. Returns false for anything but a baseline JPEG
 * that holds the window and that libjpeg decodes. */
bool decode_source(Workspace *work, bool exif, const JpegCrop *crop, Job *job, Axes *axes);

typedef struct {
    Job job;
    JpegCrop jpeg; /* only if the batch has files */
} Item;

typedef struct {
    Item *items;
    ptrdiff_t count;
    const Backend *backend;
    bool has_files, exif;
    Store *store; /* where the files' entry points are, or NULL if the items have them */
    Queue *queue; /* NULL to run on the calling thread */
    int threads;

    /* The results, which must start as zeros. The times are summed over the threads. */
    bool *is_skipped;
    _Atomic int64_t decode_ns, transform_ns;
} Batch;

/* With a store, skips every item if any file is damaged or has yet to be scanned, so that no work
 * is spent on a batch that may fail. Returns false if out of memory. */
bool run_batch(Batch *batch);

#pragma GCC visibility pop

#endif
