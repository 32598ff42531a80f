/* Writing a smaller JPEG that holds some of a file's MCUs, and decodes to the same pixels.
 *
 * The MCUs are copied in runs, each of which lies within one row and one restart interval. Only a
 * run's first DC differences must be coded again. All other bits are copied as they are. */
#include <stdlib.h>

#include "splice.h"

enum { DHT = 0xC4, SOS = 0xDA, DQT = 0xDB, APP1 = 0xE1 };
enum {
    DC_SIZES = DC_BITS + 1, /* the difference of two DC values has 0 to DC_BITS bits */
    CHROMA_MARGIN = 2,      /* subsampled colour is interpolated from pixels this far away */
    MIN_SIDE = 8,           /* libjpeg does not interpolate the colour of narrower images */
    MAX_PUT_BITS = 56,
};

/* A DC table that has a code for every size of difference. */
typedef struct {
    uint8_t definition[MAX_CODE_BITS + MAX_SYMBOLS];
    size_t definition_size;
    uint16_t codes[DC_SIZES];
    uint8_t lengths[DC_SIZES];
} DcEncoder;

/* An optimized table lacks the sizes that its file does not use. They get codes that are four bits
 * longer than the longest, which changes no other code. */
static bool build_encoder(DcEncoder *encoder, Bytes definition) {
    *encoder = (DcEncoder){.definition_size = definition.size};
    memcpy(encoder->definition, definition.data, definition.size);
    int longest = 0;
    uint32_t code = 0, unused = 0;
    const uint8_t *symbol = definition.data + MAX_CODE_BITS;
    for (int length = 1; length <= MAX_CODE_BITS; length++, code *= 2) {
        for (int count = definition.data[length - 1]; count--; symbol++, code++) {
            longest = length, unused = code + 1;
            if (*symbol < DC_SIZES) encoder->codes[*symbol] = code, encoder->lengths[*symbol] = length;
        }
    }
    code = unused << 4;
    for (int size = 0; size < DC_SIZES; size++) {
        if (encoder->lengths[size]) continue;
        if (longest + 4 > MAX_CODE_BITS || encoder->definition_size == sizeof encoder->definition)
            return false;
        encoder->codes[size] = code++, encoder->lengths[size] = longest + 4;
        encoder->definition[longest + 4 - 1]++;
        encoder->definition[encoder->definition_size++] = size;
    }
    return true;
}

typedef struct {
    uint8_t *at, *end;
    uint64_t pending; /* the bits that do not yet fill a byte, starting at the highest bit */
    unsigned pending_count;
} BitWriter;

/* Appends the highest `count` bits of `bits`, which is 1 to MAX_PUT_BITS. */
static inline void put_bits(BitWriter *writer, uint64_t bits, unsigned count) {
    const uint64_t word = writer->pending | (bits & ~(UINT64_MAX >> count)) >> writer->pending_count;
    const unsigned total = writer->pending_count + count;
    memcpy(writer->at, &(uint64_t){htobe64(word)}, sizeof word);
    writer->at += total / 8;
    writer->pending = word << (total & ~7u);
    writer->pending_count = total % 8;
}

typedef struct {
    const Workspace *work;
    const Jpeg *jpeg;
    const EntryPoint *points;
    uint64_t input_bits;
    DcEncoder encoders[MAX_TABLES];
    BitWriter writer;
    int written_dc[MAX_COMPONENTS];
} Splicer;

/* Copies whole bytes that begin `shift` bits into `from`. It may write up to 7 bytes too many. */
static void copy_shifted(uint8_t *restrict to, const uint8_t *from, unsigned shift, size_t bytes) {
    const uint64_t high = 0x0101010101010101u * (uint8_t)(0xFF << shift);
    for (size_t at = 0; at < bytes; at += 8) {
        uint64_t these, next;
        memcpy(&these, from + at, 8), memcpy(&next, from + at + 1, 8);
        memcpy(to + at, &(uint64_t){(these << shift & high) | (next >> (8 - shift) & ~high)}, 8);
    }
}

static bool copy_bits(Splicer *splicer, uint64_t from, uint64_t to) {
    BitWriter writer = splicer->writer;
    const uint8_t *bits = splicer->work->bits;
    if (from > to || to > splicer->input_bits || writer.at + (to - from) / 8 > writer.end)
        return false;
    if (to - from > MAX_PUT_BITS) {
        /* Once the output is at a whole byte, the same shift moves every byte, which vectorizes. */
        const unsigned head = 8 - writer.pending_count;
        put_bits(&writer, peek_bits(bits, from), head);
        from += head;
        const size_t bytes = (to - from) / 8;
        copy_shifted(writer.at, bits + from / 8, from % 8, bytes);
        writer.at += bytes, from += 8 * bytes;
    }
    if (from < to) put_bits(&writer, peek_bits(bits, from), (unsigned)(to - from));
    splicer->writer = writer;
    return true;
}

static bool put_dc(Splicer *splicer, int component, int dc) {
    const DcEncoder *encoder = &splicer->encoders[splicer->jpeg->table_ids[DC][component]];
    const int difference = dc - splicer->written_dc[component];
    const int size = difference ? 32 - __builtin_clz(abs(difference)) : 0;
    if (size >= DC_SIZES) return false;
    const unsigned value = (difference - (difference < 0)) & ((1 << size) - 1);
    const unsigned count = encoder->lengths[size] + size;
    const uint64_t bits = (uint64_t)encoder->codes[size] << size | value;
    put_bits(&splicer->writer, bits << (64 - count), count);
    return true;
}

/* Moves a cursor that is before MCU number `from` to just after the MCU before number `to`. */
static bool seek(const Splicer *splicer, Cursor *cursor, uint32_t from, uint32_t to) {
    const uint32_t point = to / splicer->jpeg->mcus_per_entry_point;
    const uint32_t nearest = point * splicer->jpeg->mcus_per_entry_point;
    if (nearest > from) *cursor = cursor_at(splicer->points[point]), from = nearest;
    for (; cursor->position <= splicer->input_bits; from++) {
        if (from == to) return true;
        restart_if_due(splicer->jpeg, from, cursor);
        if (!skip_mcu(splicer->work, splicer->jpeg, cursor)) break;
    }
    return false;
}

/* Copies the MCUs from `first` to before `end`. The cursor is before them, and ends after them. */
static bool copy_run(Splicer *splicer, Cursor *cursor, uint32_t first, uint32_t end) {
    const Jpeg *jpeg = splicer->jpeg;
    restart_if_due(jpeg, first, cursor);
    uint64_t copied = cursor->position;
    for (int component = 0; component < jpeg->components; component++) {
        if (!copy_bits(splicer, copied, cursor->position) ||
            !read_dc(splicer->work, component, cursor) ||
            !put_dc(splicer, component, cursor->dc[component]))
            return false;
        copied = cursor->position;
        for (int block = 0; block < jpeg->blocks[component]; block++)
            if ((block && !read_dc(splicer->work, component, cursor)) ||
                !skip_ac(splicer->work, component, cursor))
                return false;
    }
    if (!seek(splicer, cursor, first + 1, end)) return false;
    memcpy(splicer->written_dc, cursor->dc, sizeof cursor->dc);
    return copy_bits(splicer, copied, cursor->position);
}

/* The part of one stored axis that is kept: `pixels` from the start of MCU number `first`. */
typedef struct {
    uint32_t first, end, pixels;
} Span;

static bool copy_mcus(Splicer *splicer, Span rows, Span columns) {
    const Jpeg *jpeg = splicer->jpeg;
    Cursor cursor = {0};
    for (uint32_t row = rows.first, mcu = 0; row < rows.end; row++) {
        const uint32_t first = row * jpeg->mcu_counts[1] + columns.first;
        const uint32_t end = first + columns.end - columns.first;
        if (!seek(splicer, &cursor, mcu, first)) return false;
        for (mcu = first; mcu < end;) {
            uint32_t run_end = (mcu / jpeg->restart_interval + 1) * jpeg->restart_interval;
            if (run_end > end) run_end = end;
            if (!copy_run(splicer, &cursor, mcu, run_end)) return false;
            mcu = run_end;
        }
    }
    if (splicer->writer.pending_count)
        put_bits(&splicer->writer, UINT64_MAX, 8 - splicer->writer.pending_count);
    return true;
}

/* Finds the MCUs that hold the upright window. Returns false if the window is not in the image. */
static bool choose_spans(const Jpeg *jpeg, const int64_t window[4], Span spans[2],
                         int64_t kept[4]) {
    for (int upright = 0; upright < 2; upright++) {
        const int axis = upright ^ (jpeg->orientation >= 5);
        const bool is_reversed = FLIPPED_AXES[jpeg->orientation][upright];
        const int64_t size = jpeg->size[axis], mcu = jpeg->mcu_size[axis];
        const int64_t low = window[upright], high = window[upright + 2];
        if (low < 0 || low >= high || high > size) return false;
        const int64_t margin = mcu > 8 ? CHROMA_MARGIN : 0;
        int64_t begin = (is_reversed ? size - high : low) - margin;
        int64_t end = (is_reversed ? size - low : high) + margin;
        if (begin > size - MIN_SIDE) begin = size - MIN_SIDE;
        begin = begin < 0 ? 0 : begin / mcu * mcu;
        if (end < begin + MIN_SIDE) end = begin + MIN_SIDE;
        if (end > size) end = size;
        spans[axis] = (Span){begin / mcu, (end - 1) / mcu + 1, end - begin};
        kept[upright] = is_reversed ? size - end : begin;
        kept[upright + 2] = kept[upright] + end - begin;
    }
    return true;
}

/* Once something has not fitted, `size` exceeds `capacity` and nothing more is written. */
typedef struct {
    uint8_t *data;
    size_t size, capacity;
} Output;

static void put(Output *output, const void *bytes, size_t size) {
    if (output->size + size <= output->capacity) memcpy(output->data + output->size, bytes, size);
    output->size += size;
}

static void start_segment(Output *output, int marker, size_t body_size) {
    put(output, (uint8_t[]){0xFF, marker, (body_size + 2) >> 8, (body_size + 2) & 255}, 4);
}

static void put_segment(Output *output, int marker, Bytes body) {
    start_segment(output, marker, body.size);
    put(output, body.data, body.size);
}

static void put_header(Output *output, const Splicer *splicer, const Span spans[2]) {
    const Jpeg *jpeg = splicer->jpeg;
    put(output, "\xFF\xD8", 2);
    if (jpeg->orientation > 1) {
        uint8_t exif[32] = "Exif\0\0MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01";
        exif[25] = jpeg->orientation;
        put_segment(output, APP1, (Bytes){exif, sizeof exif});
    }
    for (int i = 0; i < MAX_TABLES && jpeg->quantization[i].data; i++)
        put_segment(output, DQT, jpeg->quantization[i]);

    const uint32_t height = spans[0].pixels, width = spans[1].pixels;
    start_segment(output, jpeg->frame_marker, jpeg->frame.size);
    put(output, (uint8_t[]){8, height >> 8, height & 255, width >> 8, width & 255}, 5);
    put(output, jpeg->frame.data + 5, jpeg->frame.size - 5);

    for (int class = DC; class <= AC; class++) {
        for (int id = 0; id < MAX_TABLES; id++) {
            const DcEncoder *encoder = &splicer->encoders[id];
            Bytes table = class == AC ? jpeg->huffman[AC][id]
                                      : (Bytes){encoder->definition, encoder->definition_size};
            if (!table.size) continue;
            start_segment(output, DHT, 1 + table.size);
            put(output, (uint8_t[]){class << 4 | id}, 1);
            put(output, table.data, table.size);
        }
    }
    put_segment(output, SOS, jpeg->scan);
}

static void put_stuffed(Output *output, const uint8_t *at, const uint8_t *end) {
    for (const uint8_t *escape; (escape = memchr(at, 0xFF, end - at)); at = escape + 1) {
        put(output, at, escape + 1 - at);
        put(output, "", 1);
    }
    put(output, at, end - at);
}

size_t splice_jpeg(Workspace *work, const Jpeg *jpeg, const EntryPoint *points,
                   const int64_t window[4], int64_t kept[4], uint8_t *data, size_t capacity) {
    Span spans[2];
    if (!choose_spans(jpeg, window, spans, kept) ||
        (spans[0].pixels == jpeg->size[0] && spans[1].pixels == jpeg->size[1]))
        return 0;
    /* The workspace holds the input's bits, and after their padding the output's. */
    const size_t output_start = jpeg->coded.size + PADDING_BYTES;
    if (prepare_workspace(work, jpeg, output_start + capacity) != INTACT) return 0;
    uint8_t *const bits = work->bits + output_start;
    Splicer splicer = {work, jpeg, points, .writer = {.at = bits, .end = bits + capacity}};
    for (int component = 0; component < jpeg->components; component++) {
        int id = jpeg->table_ids[DC][component];
        if (!build_encoder(&splicer.encoders[id], jpeg->huffman[DC][id])) return 0;
    }

    /* The data is needed only up to the first entry point after the last MCU that is copied. */
    const uint32_t end = (spans[0].end - 1) * jpeg->mcu_counts[1] + spans[1].end;
    const uint32_t point = end / jpeg->mcus_per_entry_point + 1;
    const bool has_point = point <= jpeg->mcus / jpeg->mcus_per_entry_point;
    const size_t enough = has_point ? cursor_at(points[point]).position / 8 + 1 : SIZE_MAX;
    size_t size = 0;
    for (Bytes coded = jpeg->coded; (unstuff(&coded, work->bits, &size, enough) & 0xF8) == 0xD0;) {}
    memset(work->bits + size, 0, PADDING_BYTES);
    splicer.input_bits = 8 * size;
    if (!copy_mcus(&splicer, spans[0], spans[1])) return 0;

    Output output = {data, 0, capacity};
    put_header(&output, &splicer, spans);
    put_stuffed(&output, bits, splicer.writer.at);
    put(&output, "\xFF\xD9", 2);
    return output.size <= capacity ? output.size : 0;
}
