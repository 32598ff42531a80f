/* Working memory that each thread keeps between calls, so that its pages are faulted in once. */
#include <pthread.h>
#include <stdlib.h>

#include "kernel.h"

#ifdef __SANITIZE_ADDRESS__ /* Blocks are fresh and exact, so that slack hides no overrun. */
enum { GROWTH = 1, MAX_KEPT = 0 };
#else
enum { GROWTH = 256 << 10, MAX_KEPT = 32 << 20 };
#endif

typedef struct {
    uint8_t *memory;
    size_t bytes;
} Block;

static pthread_key_t blocks_key;

static void free_blocks(void *value) {
    Block *blocks = value;
    for (int slot = 0; slot < SCRATCH_SLOTS; slot++) free(blocks[slot].memory);
    free(blocks);
}

bool scratch_init(void) { return pthread_key_create(&blocks_key, free_blocks) == 0; }

uint8_t *scratch_reserve(ScratchSlot slot, size_t bytes) {
    Block *blocks = pthread_getspecific(blocks_key);
    if (!blocks) {
        blocks = calloc(SCRATCH_SLOTS, sizeof(Block));
        if (!blocks || pthread_setspecific(blocks_key, blocks) != 0) {
            free(blocks);
            return NULL;
        }
    }
    Block *block = &blocks[slot];
    if (block->bytes < bytes) {
        free(block->memory);
        size_t rounded = round_up(bytes, GROWTH);
        void *memory;
        bool ok = posix_memalign(&memory, CACHE_LINE, rounded) == 0;
        *block = ok ? (Block){memory, rounded} : (Block){0};
    }
    return block->memory;
}

/* One huge image must not cost its thread that memory for good. */
void scratch_trim(void) {
    Block *blocks = pthread_getspecific(blocks_key);
    for (int slot = 0; blocks && slot < SCRATCH_SLOTS; slot++) {
        if (blocks[slot].bytes > MAX_KEPT) {
            free(blocks[slot].memory);
            blocks[slot] = (Block){0};
        }
    }
}
