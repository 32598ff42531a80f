/* Reading all of a JPEG's coded data once, to find damage and to record entry points. */
#include "splice.h"

enum { RST0 = 0xD0, RESTART_MARKERS = 8, EOI = 0xD9, FILL = 0xFF };

int unstuff(Bytes *coded, uint8_t *bits, size_t *size, size_t enough) {
    const uint8_t *at = coded->data, *end = at + coded->size;
    int marker = 0;
    while (!marker && *size < enough && at < end) {
        const uint8_t *escape = memchr(at, 0xFF, end - at);
        if (!escape) break;
        memcpy(bits + *size, at, escape - at + 1);
        *size += escape - at;
        for (at = escape; at < end - 1 && *at == 0xFF;) at++; /* A marker may follow fill bytes. */
        marker = *at++;
        if (!marker && at - escape > 2) marker = FILL;
        *size += !marker; /* FF 00 stands for the data byte FF. */
    }
    *coded = (Bytes){at, (size_t)(end - at)};
    return marker;
}

static EntryPoint entry_point_at(const Cursor *cursor) {
    EntryPoint point = cursor->position;
    for (int component = 0; component < MAX_COMPONENTS; component++)
        point = point << DC_BITS | (unsigned)(cursor->dc[component] + DC_OFFSET);
    return point;
}

Cursor cursor_at(EntryPoint point) {
    Cursor cursor;
    for (int component = MAX_COMPONENTS; component--; point >>= DC_BITS)
        cursor.dc[component] = (int)(point % (1 << DC_BITS)) - DC_OFFSET;
    cursor.position = point;
    return cursor;
}

/* Only certain damage is reported. A file that is merely irregular is UNSUPPORTED, because
 * encoders do write such files, and libjpeg decodes them. */
Outcome scan_jpeg(Workspace *work, const Jpeg *jpeg, EntryPoint *points, size_t count) {
    Outcome outcome = prepare_workspace(work, jpeg, jpeg->coded.size);
    if (outcome != INTACT) return outcome;
    memset(points, 0, count * sizeof *points);

    Bytes coded = jpeg->coded;
    Cursor cursor = {0};
    size_t size = 0;
    int marker = RST0 + RESTART_MARKERS - 1;
    uint32_t until_entry_point = 0;
    for (uint32_t mcu = 0, interval_end = 0;; mcu++) {
        if (count && !until_entry_point--) {
            *points++ = entry_point_at(&cursor);
            until_entry_point = jpeg->mcus_per_entry_point - 1;
        }
        if (mcu == jpeg->mcus) return marker == EOI ? outcome : UNSUPPORTED;
        if (mcu == interval_end) {
            /* Decoders may skip a stray marker, so damage is certain only at the file's end. */
            if (marker < RST0 || marker >= RST0 + RESTART_MARKERS)
                return marker == EOI ? ENDS_EARLY : UNSUPPORTED;
            unsigned number = (mcu / jpeg->restart_interval - 1) % RESTART_MARKERS;
            bool has_stray_bytes = (cursor.position + 7) / 8 != size;
            if (has_stray_bytes || (unsigned)marker != RST0 + number) outcome = UNSUPPORTED;
            cursor = (Cursor){8 * size, {0}};
            interval_end += jpeg->restart_interval;
            marker = unstuff(&coded, work->bits, &size, SIZE_MAX);
            /* libjpeg-turbo misreads FF FF 00, so a spliced file would have other pixels. */
            if (marker == FILL) return UNSUPPORTED;
            memset(work->bits + size, 0, PADDING_BYTES);
        }
        bool is_valid = skip_mcu(work, jpeg, &cursor);
        /* Some encoders drop the last bits of the image, which a decoder replaces with zeros. */
        if (cursor.position > 8 * size) return mcu == jpeg->mcus - 1 ? UNSUPPORTED : ENDS_EARLY;
        if (!is_valid) return mcu == jpeg->mcus - 1 ? UNSUPPORTED : BAD_CODE;
        for (int component = 0; component < MAX_COMPONENTS; component++) {
            if ((unsigned)(cursor.dc[component] + DC_OFFSET) >> DC_BITS) {
                outcome = UNSUPPORTED;
                cursor.dc[component] = 0; /* Keeps the sum from overflowing. */
            }
        }
    }
}
