/* Sharing a batch among threads. Each takes one item after another until none is left. */
#include "batch.h"

#include <stdlib.h>
#include <time.h>

typedef enum { GO_ON, NEEDS_SCAN, NO_MEMORY } Status;

/* One step of the work, for every item. */
typedef struct Pass {
    Batch *batch;
    Status (*run_item)(Batch *batch, ptrdiff_t index, Workspace *work, int64_t *decode_ns);
    _Atomic ptrdiff_t next_item;
    _Atomic Status status;
} Pass;

static int64_t nanoseconds_now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

static void run_items(void *argument) {
    Pass *pass = argument;
    Batch *batch = pass->batch;
    int64_t started_at = nanoseconds_now(), decode_ns = 0;
    Workspace *work = batch->has_files ? malloc(sizeof *work) : NULL;
    if (work) init_workspace(work);
    if (batch->has_files && !work) pass->status = NO_MEMORY;
    for (ptrdiff_t index; pass->status == GO_ON && (index = pass->next_item++) < batch->count;) {
        const Status status = pass->run_item(batch, index, work, &decode_ns);
        if (status != GO_ON) pass->status = status;
    }
    batch->backend->flush();
    if (work) free(work->bits);
    free(work);
    scratch_trim();
    batch->decode_ns += decode_ns;
    batch->transform_ns += nanoseconds_now() - started_at - decode_ns;
}

static Status run_pass(Pass *pass) {
    if (pass->batch->queue)
        run_on_threads(pass->batch->queue, pass->batch->threads, run_items, pass);
    else
        run_items(pass);
    return pass->status;
}

static Status load_points(Batch *batch, ptrdiff_t index, Workspace *work, int64_t *decode_ns) {
    JpegCrop *jpeg = &batch->items[index].jpeg;
    const int64_t start = nanoseconds_now();
    const Outcome outcome = load_or_scan(work, (Bytes){jpeg->file, jpeg->file_bytes}, batch->store,
                                         false, (EntryPoint *)jpeg->entry_points);
    *decode_ns += nanoseconds_now() - start;
    if (outcome == UNSUPPORTED) jpeg->entry_points = NULL;
    return outcome == INTACT || outcome == UNSUPPORTED ? GO_ON : NEEDS_SCAN;
}

static Status resample(Batch *batch, ptrdiff_t index, Workspace *work, int64_t *decode_ns) {
    Item *item = &batch->items[index];
    Axes axes;
    if (!plan_axes(&item->job, &axes)) return NO_MEMORY;
    if (batch->has_files) {
        const int64_t start = nanoseconds_now();
        batch->is_skipped[index] = !decode_source(work, batch->exif, &item->jpeg, &item->job, &axes);
        *decode_ns += nanoseconds_now() - start;
        if (batch->is_skipped[index]) return GO_ON;
    }
    return resample_image(&item->job, &axes, batch->backend) ? GO_ON : NO_MEMORY;
}

/* Gives each item room for its entry points, in one block. NULL if out of memory. */
static void *allocate_points(Batch *batch) {
    size_t total = 0;
    for (Item *item = batch->items; item < batch->items + batch->count; item++)
        total += item->jpeg.entry_point_bytes = entry_point_bytes(item->jpeg.file_bytes);
    uint8_t *block = malloc(total + 1), *next = block;
    for (Item *item = batch->items; block && item < batch->items + batch->count; item++) {
        item->jpeg.entry_points = next;
        next += item->jpeg.entry_point_bytes;
    }
    return block;
}

bool run_batch(Batch *batch) {
    void *points = NULL;
    Status status = GO_ON;
    if (batch->store) {
        points = allocate_points(batch);
        status = points ? run_pass(&(Pass){.batch = batch, .run_item = load_points}) : NO_MEMORY;
    }
    if (status == NEEDS_SCAN) memset(batch->is_skipped, true, batch->count);
    if (status == GO_ON) status = run_pass(&(Pass){.batch = batch, .run_item = resample});
    free(points);
    return status != NO_MEMORY;
}
