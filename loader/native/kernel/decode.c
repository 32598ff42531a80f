/* Decoding one crop of a JPEG into scratch memory, so that it is resampled while still cached. */
#include "batch.h"

/* libjpeg-turbo uses its faster Huffman decoder only while 512 bytes per block of an MCU remain. It
 * reads nothing after the end marker, so these bytes need no particular value. */
enum { TRAILING_BYTES = 512 * 10 };

bool decode_source(Workspace *work, bool exif, const JpegCrop *crop, Job *job, Axes *axes) {
    Bytes file = {crop->file, crop->file_bytes};
    Jpeg jpeg;
    if (!crop->entry_points ||
        crop->entry_point_bytes != entry_point_bytes(file.size) ||
        parse_jpeg(file, exif, &jpeg) != INTACT)
        return false;
    const bool is_transposed = jpeg.orientation >= 5;
    int64_t kept[4] = {0, 0, jpeg.size[is_transposed], jpeg.size[!is_transposed]}, rectangle[4];
    if (crop->window[2] > kept[2] || crop->window[3] > kept[3]) return false;
    const int64_t top = crop->window[0] + axes->y.first, left = crop->window[1] + axes->x.first;
    const int64_t window[4] = {top, left, top + axes->y.span, left + axes->x.span};

    if (crop->entry_point_bytes) {
        const size_t capacity = file.size + EXTRA_OUTPUT_BYTES;
        uint8_t *spliced = scratch_reserve(SCRATCH_FILE, capacity + TRAILING_BYTES);
        if (!spliced) return false;
        const size_t size =
            splice_jpeg(work, &jpeg, crop->entry_points, window, rectangle, spliced, capacity);
        if (size) {
            file = (Bytes){spliced, size + TRAILING_BYTES};
            memcpy(kept, rectangle, sizeof kept);
        }
    }
    Pixels pixels = {NULL, kept[2] - kept[0], kept[3] - kept[1], job->channels};
    job->source_stride = pixels.width * pixels.channels;
    pixels.data = scratch_reserve(SCRATCH_DECODED, pixels.height * job->source_stride);
    if (!pixels.data || !decode_jpeg(file, jpeg.orientation, pixels)) return false;
    job->source =
        pixels.data + (top - kept[0]) * job->source_stride + (left - kept[1]) * job->channels;
    axes->x.first = axes->y.first = 0;
    return true;
}
