/* The parts of a JPEG's header that the scanner and the splicer need. */
#include "splice.h"

enum { SOF0 = 0xC0, SOF1 = 0xC1, SOF2 = 0xC2, DHT = 0xC4, SOS = 0xDA, DQT = 0xDB, DRI = 0xDD };
enum { LIBJPEG_MAX_SIDE = 65500 };

static bool parse_huffman_tables(Bytes body, Jpeg *jpeg) {
    while (body.size > MAX_CODE_BITS) {
        int class = body.data[0] >> 4, id = body.data[0] & 15;
        size_t size = MAX_CODE_BITS;
        for (int length = 1; length <= MAX_CODE_BITS; length++) size += body.data[length];
        if (class > AC || id >= MAX_TABLES || size > MAX_CODE_BITS + MAX_SYMBOLS ||
            size >= body.size)
            return false;
        jpeg->huffman[class][id] = (Bytes){body.data + 1, size};
        body = skip(body, 1 + size);
    }
    return body.size == 0;
}

/* True if a single scan holds every coefficient of every component, in the frame's order. */
static bool parse_scan(Jpeg *jpeg) {
    const int count = jpeg->components = jpeg->frame.data[5];
    const uint8_t *scan = jpeg->scan.data, *frame = jpeg->frame.data + 6;
    if (jpeg->scan.size != 4 + 2u * count || scan[0] != count ||
        memcmp(scan + 1 + 2 * count, "\0\x3F\0", 3))
        return false;
    if (count > 1 && (frame[0] == frame[3] || frame[0] == frame[6] || frame[3] == frame[6]))
        return false;
    for (int component = 0; component < count; component++) {
        if (scan[1 + 2 * component] != frame[3 * component]) return false;
        for (int class = DC; class <= AC; class++) {
            int id = scan[2 + 2 * component] >> (class == DC ? 4 : 0) & 15;
            if (id >= MAX_TABLES || !jpeg->huffman[class][id].size) return false;
            jpeg->table_ids[class][component] = id;
        }
        jpeg->blocks[component] = 1;
    }
    return true;
}

static bool parse_geometry(Jpeg *jpeg, size_t file_bytes) {
    /* A grey image's MCU is one block, whatever its header says. */
    const int sampling = jpeg->components == 1 ? 0x11 : jpeg->frame.data[7];
    const int factors[2] = {sampling & 15, sampling >> 4};
    jpeg->blocks[0] = factors[0] * factors[1];
    for (int axis = 0; axis < 2; axis++) {
        jpeg->size[axis] = big16(jpeg->frame.data + 1 + 2 * axis);
        if (jpeg->size[axis] > LIBJPEG_MAX_SIDE) return false;
        jpeg->mcu_size[axis] = 8 * factors[axis];
        jpeg->mcu_counts[axis] = (jpeg->size[axis] - 1) / jpeg->mcu_size[axis] + 1;
    }
    jpeg->mcus = jpeg->mcu_counts[0] * jpeg->mcu_counts[1];
    if (!jpeg->restart_interval) jpeg->restart_interval = jpeg->mcus;
    size_t points = entry_point_count(file_bytes);
    jpeg->mcus_per_entry_point = jpeg->mcus / (points ? points : 1) + 1;
    return true;
}

Outcome parse_jpeg(Bytes file, bool exif, Jpeg *jpeg) {
    Size size;
    /* This also checks the lengths of the segments and the frame, which are trusted below. */
    if (file.size >= MAX_FILE_BYTES || !is_passthrough_jpeg(file, exif, &size)) return UNSUPPORTED;
    *jpeg = (Jpeg){.orientation = size.orientation, .coded = skip(file, 2)};
    bool is_supported = true;
    for (int marker = 0, quantization_segments = 0; marker != SOS;) {
        marker = jpeg->coded.data[1];
        Bytes body = {jpeg->coded.data + 4, big16(jpeg->coded.data + 2) - 2};
        jpeg->coded = skip(jpeg->coded, 4 + body.size);
        if (marker == DHT) {
            if (!parse_huffman_tables(body, jpeg)) return BAD_TABLE;
        } else if (marker == DQT && quantization_segments < MAX_TABLES) {
            jpeg->quantization[quantization_segments++] = body;
        } else if (marker == DRI && body.size == 2) {
            jpeg->restart_interval = big16(body.data);
        } else if (marker == SOF0 || marker == SOF1) {
            jpeg->frame = body, jpeg->frame_marker = marker;
        } else if (marker == SOS) {
            jpeg->scan = body;
        } else if (marker == SOF2 || marker == DQT || marker == DRI) {
            is_supported = false;
        }
    }
    is_supported = is_supported && parse_scan(jpeg) && parse_geometry(jpeg, file.size);
    return is_supported ? INTACT : UNSUPPORTED;
}
