/* Decoding one crop of a JPEG into scratch memory, so that it is resampled while still cached. */
#include <stdlib.h>

#include "../splice/splice.h"
#include "kernel.h"

struct JpegDecoder {
    Workspace work;
    bool exif;
};

JpegDecoder *new_jpeg_decoder(bool exif) {
    JpegDecoder *decoder = malloc(sizeof *decoder);
    if (!decoder) return NULL;
    init_workspace(&decoder->work);
    decoder->exif = exif;
    return decoder;
}

void free_jpeg_decoder(JpegDecoder *decoder) {
    if (decoder) free(decoder->work.bits);
    free(decoder);
}

bool decode_source(JpegDecoder *decoder, const JpegCrop *crop, Job *job) {
    Bytes file = {crop->file, crop->file_bytes};
    const int64_t *window = crop->window;
    Jpeg jpeg;
    if (!crop->entry_points ||
        crop->entry_point_bytes != entry_point_count(file.size) * sizeof(EntryPoint) ||
        parse_jpeg(file, decoder->exif, &jpeg) != INTACT)
        return false;
    const bool is_transposed = jpeg.orientation >= 5;
    int64_t kept[4] = {0, 0, jpeg.size[is_transposed], jpeg.size[!is_transposed]}, rectangle[4];
    if (window[2] > kept[2] || window[3] > kept[3]) return false;

    if (crop->entry_point_bytes) {
        const size_t capacity = file.size + EXTRA_OUTPUT_BYTES;
        uint8_t *spliced = scratch_reserve(SCRATCH_FILE, capacity);
        if (!spliced) return false;
        const size_t size = splice_jpeg(&decoder->work, &jpeg, crop->entry_points, window,
                                        rectangle, spliced, capacity);
        if (size) {
            file = (Bytes){spliced, size};
            memcpy(kept, rectangle, sizeof kept);
        }
    }
    Pixels pixels = {NULL, kept[2] - kept[0], kept[3] - kept[1], job->channels};
    job->source_stride = pixels.width * pixels.channels;
    pixels.data = scratch_reserve(SCRATCH_DECODED, pixels.height * job->source_stride);
    if (!pixels.data || !decode_jpeg(file, jpeg.orientation, pixels)) return false;
    job->source = pixels.data + (window[0] - kept[0]) * job->source_stride +
                  (window[1] - kept[1]) * job->channels;
    return true;
}
