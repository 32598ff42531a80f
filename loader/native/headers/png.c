#include "headers.h"

enum { SIGNATURE_BYTES = 8, CHUNK_OVERHEAD = 12, HEADER_BYTES = 13, HAS_COLOUR = 2 };

typedef struct {
    const uint8_t *type;
    Bytes body, whole;
} Chunk;

/* Moves the first chunk out of `rest`. Returns false if that chunk is incomplete. */
static bool take_chunk(Bytes *rest, Chunk *chunk) {
    if (rest->size < CHUNK_OVERHEAD) return false;
    size_t length = big32(rest->data);
    if (length > rest->size - CHUNK_OVERHEAD) return false;
    const uint8_t *start = rest->data;
    *chunk = (Chunk){start + 4, {start + 8, length}, {start, CHUNK_OVERHEAD + length}};
    *rest = skip(*rest, chunk->whole.size);
    return true;
}

static bool is_any(Chunk chunk, const char *types) {
    for (; *types; types += 4)
        if (!memcmp(chunk.type, types, 4)) return true;
    return false;
}

static bool is_optional(Chunk chunk) { return chunk.type[0] >= 'a' && chunk.type[0] <= 'z'; }

static bool may_hold_orientation(Chunk chunk) {
    Bytes body = chunk.body;
    return is_any(chunk, "eXIf") ||
           (is_any(chunk, "tEXtzTXtiTXt") &&
            (STARTS_WITH(body, "exif\0") || STARTS_WITH(body, "Raw profile type exif\0") ||
             STARTS_WITH(body, "XML:com.adobe.xmp\0")));
}

bool is_passthrough_png(Bytes file, bool exif, bool grey, Size *size, bool *has_optional_chunks) {
    if (!STARTS_WITH(file, "\x89PNG\r\n\x1A\n\0\0\0\rIHDR") ||
        file.size < SIGNATURE_BYTES + CHUNK_OVERHEAD + HEADER_BYTES)
        return false;
    const uint8_t *header = file.data + SIGNATURE_BYTES + 8;
    *size = (Size){.height = big32(header + 4), .width = big32(header)};
    if (!size->height || !size->width || header[8] > 8) return false;
    bool converts_to_grey = grey && (header[9] & HAS_COLOUR);

    Chunk chunk;
    for (Bytes rest = skip(file, SIGNATURE_BYTES); take_chunk(&rest, &chunk);) {
        if (is_any(chunk, "IEND")) return true;
        if (is_any(chunk, "acTLfcTLfdAT") || (exif && may_hold_orientation(chunk)) ||
            (converts_to_grey && is_any(chunk, "gAMAsRGBiCCPcHRMcICP")))
            return false;
        *has_optional_chunks |= is_optional(chunk);
    }
    return false;
}

static uint8_t *append(uint8_t *end, Bytes bytes) {
    memcpy(end, bytes.data, bytes.size);
    return end + bytes.size;
}

size_t strip_png(Bytes file, uint8_t *stripped) {
    uint8_t *end = append(stripped, (Bytes){file.data, SIGNATURE_BYTES});
    Bytes rest = skip(file, SIGNATURE_BYTES);
    for (Chunk chunk; take_chunk(&rest, &chunk);) {
        if (!is_optional(chunk)) end = append(end, chunk.whole);
        if (is_any(chunk, "IEND")) break;
    }
    return (size_t)(append(end, rest) - stripped);
}
