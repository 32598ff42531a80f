/* Working memory that each thread keeps between calls, so that its pages are faulted in once. */
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>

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

/* On the heap, large blocks of ever new sizes would leave holes of several times their size. */
static bool is_mapped(size_t bytes) { return MAX_KEPT_BYTES && bytes > MAX_KEPT_BYTES; }

static Block new_block(size_t bytes) {
    void *memory;
    if (!is_mapped(bytes))
        return posix_memalign(&memory, CACHE_LINE, bytes) ? (Block){0} : (Block){memory, bytes};
    memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return (Block){0};
    madvise(memory, bytes, MADV_HUGEPAGE);
    return (Block){memory, bytes};
}

static void free_block(Block *block) {
    if (is_mapped(block->bytes))
        munmap(block->memory, block->bytes);
    else
        free(block->memory);
    *block = (Block){0};
}

static void free_blocks(void *value) {
    Block *blocks = value;
    for (int kind = 0; kind < SCRATCH_KINDS; kind++) free_block(&blocks[kind]);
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
        free_block(block);
        *block = new_block(round_up(bytes, GROWTH_BYTES));
    }
    return block->memory;
}

/* Frees large blocks, so that a thread does not keep the memory of one large photo forever. */
void scratch_trim(void) {
    Block *blocks = pthread_getspecific(blocks_key);
    for (int kind = 0; blocks && kind < SCRATCH_KINDS; kind++)
        if (blocks[kind].bytes > MAX_KEPT_BYTES) free_block(&blocks[kind]);
}
