/* Huffman tables, and moving through coded data without computing the AC coefficients. */
#include <stdlib.h>

#include "splice.h"

enum { COEFFICIENTS = 64, SIXTEEN_ZEROS = 0xF0, MAX_DC_SYMBOL = 15 };

/* An AC symbol is a run of zeros in its high four bits, and the bit count of the next value. */
static unsigned skip_of(int symbol, int code_bits) {
    bool ends_block = !(symbol & 15) && symbol != SIXTEEN_ZEROS;
    int coefficients = ends_block ? SKIP_END_OF_BLOCK : (symbol >> 4) + 1;
    return coefficients << SKIP_SHIFT | (code_bits + (symbol & 15));
}

/* Fills the sums for a lookahead of `width` bits, from those for narrower ones. */
static void build_skips(Huffman *table, int width) {
    uint16_t *entry = table->skips + (1 << width), *end = entry + (1 << width);
    const uint8_t *symbol = table->definition + MAX_CODE_BITS;
    for (int length = 1; length <= width; length++) {
        for (int count = table->definition[length - 1]; count--; symbol++) {
            const unsigned first = skip_of(*symbol, length), entries = 1u << (width - length);
            const int rest = width - length - (*symbol & 15);
            if (rest <= 0 || first >> SKIP_SHIFT == SKIP_END_OF_BLOCK) {
                for (unsigned i = 0; i < entries; i++) entry[i] = first;
            } else {
                const uint16_t *following = table->skips + (1 << rest);
                for (unsigned start = 0; start < entries; start += 1u << rest)
                    for (size_t i = 0; i < 1u << rest; i++) entry[start + i] = first + following[i];
            }
            entry += entries;
        }
    }
    while (entry < end) *entry++ = width == LOOKAHEAD_BITS ? SKIP_LONG_CODE << SKIP_SHIFT : 0;
}

/* Returns false if the definition is not a valid table. */
static bool build_huffman(Huffman *table, Bytes definition, int class) {
    if (table->definition_size == definition.size &&
        !memcmp(table->definition, definition.data, definition.size))
        return true;
    table->definition_size = 0;
    memcpy(table->definition, definition.data, definition.size);

    uint16_t *entry = table->short_codes;
    uint32_t code = 0, index = MAX_CODE_BITS;
    for (int length = 1; length <= MAX_CODE_BITS; length++, code *= 2) {
        table->symbol_offset[length] = (int32_t)index - (int32_t)code;
        table->code_limit[length] = code += definition.data[length - 1];
        if (code >= 1u << length) return false; /* No code may consist of ones only. */
        for (int count = definition.data[length - 1]; count--; index++) {
            const uint16_t value = length << 8 | definition.data[index];
            if (class == DC && definition.data[index] > MAX_DC_SYMBOL) return false;
            for (int i = (1 << LOOKAHEAD_BITS) >> length; i--;) *entry++ = value;
        }
    }
    while (entry < table->short_codes + (1 << LOOKAHEAD_BITS)) *entry++ = 0;
    for (int width = 1; class == AC && width <= LOOKAHEAD_BITS; width++) build_skips(table, width);
    table->definition_size = definition.size;
    return true;
}

void init_workspace(Workspace *work) {
    work->bits = NULL, work->capacity = 0;
    for (int id = 0; id < MAX_TABLES; id++)
        work->tables[DC][id].definition_size = work->tables[AC][id].definition_size = 0;
}

Outcome prepare_workspace(Workspace *work, const Jpeg *jpeg, size_t bytes) {
    for (int class = DC; class <= AC; class++) {
        for (int component = 0; component < jpeg->components; component++) {
            int id = jpeg->table_ids[class][component];
            Huffman *table = &work->tables[class][id];
            if (!build_huffman(table, jpeg->huffman[class][id], class)) return BAD_TABLE;
            work->table_of[class][component] = table;
        }
    }
    if (work->capacity < bytes + PADDING_BYTES) {
        free(work->bits);
        work->bits = malloc(bytes + PADDING_BYTES);
        work->capacity = work->bits ? bytes + PADDING_BYTES : 0;
    }
    return work->bits ? INTACT : OUT_OF_MEMORY;
}

/* Returns length << 8 | symbol for the code that `next` starts with, or 0 if it is invalid. */
static inline unsigned decode_symbol(const Huffman *table, uint64_t next) {
    unsigned found = table->short_codes[next >> (64 - LOOKAHEAD_BITS)];
    for (int length = LOOKAHEAD_BITS + 1; !found && length <= MAX_CODE_BITS; length++) {
        int32_t code = (int32_t)(next >> (64 - length));
        if ((uint32_t)code < table->code_limit[length])
            found = length << 8 | table->definition[code + table->symbol_offset[length]];
    }
    return found;
}

inline bool read_dc(const Workspace *work, int component, Cursor *cursor) {
    const uint64_t next = peek_bits(work->bits, cursor->position);
    const unsigned found = decode_symbol(work->table_of[DC][component], next);
    const int length = found >> 8, size = found & 15;
    const int value = (int)(next << length >> 32 >> (32 - size));
    /* A value whose first bit is 0 stands for a negative difference. */
    cursor->dc[component] += value - (-(value < (1 << size >> 1)) & ((1 << size) - 1));
    cursor->position += length + size;
    return found;
}

inline bool skip_ac(const Workspace *work, int component, Cursor *cursor) {
    const Huffman *table = work->table_of[AC][component];
    const uint16_t *skips = table->skips + (1 << LOOKAHEAD_BITS);
    uint64_t position = cursor->position, next = peek_bits(work->bits, position);
    for (unsigned done = 1;;) {
        /* The lookup uses the bits that are at hand, so that it need not wait for this load. */
        const uint64_t reloaded = peek_bits(work->bits, position);
        unsigned sum = skips[next >> (64 - LOOKAHEAD_BITS)], total = done + (sum >> SKIP_SHIFT);
        if (__builtin_expect(total >= COEFFICIENTS, 0)) {
            if (total != COEFFICIENTS && total - SKIP_END_OF_BLOCK >= COEFFICIENTS) {
                /* The code is long, or the sum reaches into the next block: take one symbol. */
                const unsigned found = decode_symbol(table, reloaded);
                sum = skip_of(found & 255, found >> 8);
                total = done + (sum >> SKIP_SHIFT);
                if (!found || (total > COEFFICIENTS && found & 15)) return false;
            }
            if (total >= COEFFICIENTS) {
                cursor->position = position + sum % (1 << SKIP_SHIFT);
                return true;
            }
        }
        done = total;
        next = reloaded << sum % (1 << SKIP_SHIFT);
        position += sum % (1 << SKIP_SHIFT);
    }
}

bool skip_mcu(const Workspace *work, const Jpeg *jpeg, Cursor *cursor) {
    Cursor local = *cursor; /* The compiler can keep a local cursor in registers. */
    bool ok = true;
    for (int component = 0; ok && component < jpeg->components; component++)
        for (int block = 0; ok && block < jpeg->blocks[component]; block++)
            ok = read_dc(work, component, &local) && skip_ac(work, component, &local);
    *cursor = local;
    return ok;
}
