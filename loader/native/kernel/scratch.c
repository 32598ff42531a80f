/* Working memory that each thread keeps between calls, so that its pages are faulted in once. */
#include <pthread.h>
#include <stdlib.h>

#include "kernel.h"

#ifdef __SANITIZE_ADDRESS__ /* Allocate new, exact-size blocks, so that overruns are detected. */
enum { GROWTH_BYTES = 1, MAX_KEPT_BYTES = 0 };
#else /* Even an idle thread keeps its blocks, so the limit suits images of about a megapixel. */
enum { GROWTH_BYTES = 256 << 10, MAX_KEPT_BYTES = 4 << 20 };
#endif

typedef struct {
    uint8_t *memory;
    size_t bytes;
} Block;

static pthread_key_t blocks_key;

static void free_blocks(void *value) {
    Block *blocks = value;
    for (int kind = 0; kind < SCRATCH_KINDS; kind++) free(blocks[kind].memory);
    free(blocks);
}

bool scratch_init(void) { return pthread_key_create(&blocks_key, free_blocks) == 0; }

uint8_t *scratch_reserve(ScratchKind kind, size_t bytes) {
    Block *blocks = pthread_getspecific(blocks_key);
    if (!blocks) {
        blocks = calloc(SCRATCH_KINDS, sizeof(Block));
        if (!blocks || pthread_setspecific(blocks_key, blocks) != 0) {
            free(blocks);
            return NULL;
        }
    }
    Block *block = &blocks[kind];
    if (block->bytes < bytes) {
        free(block->memory);
        size_t rounded = round_up(bytes, GROWTH_BYTES);
        void *memory;
        bool ok = posix_memalign(&memory, CACHE_LINE, rounded) == 0;
        *block = ok ? (Block){memory, rounded} : (Block){0};
    }
    return block->memory;
}

/* Frees large blocks, so that a thread does not keep the memory of one large photo forever. */
void scratch_trim(void) {
    Block *blocks = pthread_getspecific(blocks_key);
    for (int kind = 0; blocks && kind < SCRATCH_KINDS; kind++) {
        if (blocks[kind].bytes > MAX_KEPT_BYTES) {
            free(blocks[kind].memory);
            blocks[kind] = (Block){0};
        }
    }
}
