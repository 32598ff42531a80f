/* Decoding with the libjpeg-turbo that Pillow has loaded. Its Python bindings all take the GIL for
 * each image. No header of it is installed, so the few parts of its ABI in use are declared here. */
#define _GNU_SOURCE /* RTLD_NOLOAD */
#include <dlfcn.h>
#include <setjmp.h>
#include <stdlib.h>

#include "splice.h"

enum { GREY_SPACE = 1, RGB_SPACE = 2, OPAQUE_BYTES = 1024, ROWS_PER_CALL = 16 };

typedef struct Decompressor Decompressor;

/* The start of `struct jpeg_error_mgr`. */
typedef struct {
    void (*on_error)(Decompressor *);
    void (*on_message)(Decompressor *, int level);
    void (*other_handlers[3])(void);
    int code, parameters[2];
    uint8_t opaque[OPAQUE_BYTES];
    jmp_buf escape;
} Errors;

/* The start of `struct jpeg_decompress_struct`, which is the same in ABI versions 62 to 80. */
struct Decompressor {
    Errors *errors;
    void *memory, *progress, *client_data;
    int is_decompressor, state;
    void *source;
    unsigned width, height;
    int components, stored_space, output_space;
    uint8_t opaque[OPAQUE_BYTES];
};

static struct {
    Errors *(*std_error)(Errors *);
    void (*CreateDecompress)(Decompressor *, int version, size_t size);
    void (*mem_src)(Decompressor *, const uint8_t *, unsigned long size);
    int (*read_header)(Decompressor *, int require_image);
    int (*start_decompress)(Decompressor *);
    unsigned (*read_scanlines)(Decompressor *, uint8_t **rows, unsigned count);
    void (*destroy_decompress)(Decompressor *);
    int version, size;
} library;

static void escape(Decompressor *decompressor) { longjmp(decompressor->errors->escape, 1); }

/* The scanner has found the file intact, so a warning can only concern its metadata. */
static void ignore(Decompressor *decompressor, int level) { (void)decompressor, (void)level; }

static void init(Decompressor *decompressor, Errors *errors) {
    *decompressor = (Decompressor){.errors = library.std_error(errors)};
    errors->on_error = escape, errors->on_message = ignore;
}

/* The library refuses a wrong version or size, and its error gives the right value. */
static int expected_instead_of(int version, size_t size) {
    Decompressor decompressor;
    Errors errors;
    init(&decompressor, &errors);
    if (!setjmp(errors.escape)) library.CreateDecompress(&decompressor, version, size);
    return errors.parameters[0];
}

bool load_libjpeg(const char *dependent) {
    void *handle = dlopen(dependent, RTLD_LAZY | RTLD_NOLOAD);
#define FIND(name) (*(void **)&library.name = dlsym(handle, "jpeg_" #name))
    if (!(handle && FIND(std_error) && FIND(CreateDecompress) && FIND(mem_src) &&
          FIND(read_header) && FIND(start_decompress) && FIND(read_scanlines) &&
          FIND(destroy_decompress)))
        return false;
    const int version = expected_instead_of(0, 0), size = expected_instead_of(version, 0);
    if (version < 62 || version > 80 || size <= 0 || size > OPAQUE_BYTES) return false;
    library.version = version, library.size = size;
    return true;
}

/* Copies `count` stored rows, the first of which is number `top`, to their upright places. */
static void turn_rows(const uint8_t *rows, size_t top, size_t count, int orientation, Pixels to) {
    const bool flips_y = FLIPPED_AXES[orientation][0], flips_x = FLIPPED_AXES[orientation][1];
    const ptrdiff_t channels = to.channels, stride = to.width * channels;
    const ptrdiff_t down = flips_y ? -stride : stride, right = flips_x ? -channels : channels;
    const bool is_transposed = orientation >= 5;
    const ptrdiff_t row_step = is_transposed ? right : down, step = is_transposed ? down : right;
    const ptrdiff_t width = is_transposed ? to.height : to.width;
    uint8_t *corner = to.data + flips_y * (to.height - 1) * stride + flips_x * (stride - channels);
    for (ptrdiff_t x = 0; x < width; x++) {
        for (ptrdiff_t row = 0; row < (ptrdiff_t)count; row++) {
            const uint8_t *from = rows + (row * width + x) * channels;
            uint8_t *pixel = corner + ((ptrdiff_t)top + row) * row_step + x * step;
            if (channels == 3)
                memcpy(pixel, from, 3);
            else
                *pixel = *from;
        }
    }
}

/* `strip` has room for ROWS_PER_CALL stored rows. It is NULL if the image is stored upright. */
static bool read_image(Decompressor *decompressor, Bytes file, int orientation, uint8_t *strip,
                       Pixels pixels) {
    const size_t height = orientation >= 5 ? pixels.width : pixels.height;
    const size_t width = orientation >= 5 ? pixels.height : pixels.width;
    library.CreateDecompress(decompressor, library.version, library.size);
    library.mem_src(decompressor, file.data, file.size);
    library.read_header(decompressor, true);
    if (decompressor->height != height || decompressor->width != width) return false;
    decompressor->output_space = pixels.channels == 1 ? GREY_SPACE : RGB_SPACE;
    library.start_decompress(decompressor);
    for (size_t top = 0, stride = width * pixels.channels; top < height; top += ROWS_PER_CALL) {
        uint8_t *rows[ROWS_PER_CALL], *first = strip ? strip : pixels.data + top * stride;
        unsigned count = 0;
        for (; count < ROWS_PER_CALL && top + count < height; count++)
            rows[count] = first + count * stride;
        for (unsigned done = 0, read; done < count; done += read)
            if (!(read = library.read_scanlines(decompressor, rows + done, count - done)))
                return false;
        if (strip) turn_rows(strip, top, count, orientation, pixels);
    }
    return true;
}

bool decode_jpeg(Bytes file, int orientation, Pixels pixels) {
    if (!library.version) return false;
    const size_t strip_bytes = ROWS_PER_CALL * (pixels.height + pixels.width) * pixels.channels;
    uint8_t *volatile strip = orientation > 1 ? malloc(strip_bytes) : NULL;
    if (orientation > 1 && !strip) return false;
    Decompressor decompressor;
    Errors errors;
    init(&decompressor, &errors);
    volatile bool ok = false;
    if (!setjmp(errors.escape)) ok = read_image(&decompressor, file, orientation, strip, pixels);
    library.destroy_decompress(&decompressor);
    free(strip);
    return ok;
}
