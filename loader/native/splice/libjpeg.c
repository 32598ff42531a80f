/* Decoding with the libjpeg-turbo that Pillow has loaded. Its Python bindings all take the GIL for
 * each image. No header of it is installed, so the few parts of its ABI in use are declared here. */
#define _GNU_SOURCE /* RTLD_NOLOAD */
#include <dlfcn.h>
#include <setjmp.h>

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

static bool read_image(Decompressor *decompressor, Bytes file, Pixels pixels) {
    library.CreateDecompress(decompressor, library.version, library.size);
    library.mem_src(decompressor, file.data, file.size);
    library.read_header(decompressor, true);
    if (decompressor->height != pixels.height || decompressor->width != pixels.width) return false;
    decompressor->output_space = pixels.channels == 1 ? GREY_SPACE : RGB_SPACE;
    library.start_decompress(decompressor);
    for (size_t top = 0, read; top < pixels.height; top += read) {
        uint8_t *rows[ROWS_PER_CALL];
        unsigned count = 0;
        for (; count < ROWS_PER_CALL && top + count < pixels.height; count++)
            rows[count] = pixels.data + (top + count) * pixels.width * pixels.channels;
        if (!(read = library.read_scanlines(decompressor, rows, count))) return false;
    }
    return true;
}

bool decode_jpeg(Bytes file, Pixels pixels) {
    if (!library.version) return false;
    Decompressor decompressor;
    Errors errors;
    init(&decompressor, &errors);
    volatile bool ok = false;
    if (!setjmp(errors.escape)) ok = read_image(&decompressor, file, pixels);
    library.destroy_decompress(&decompressor);
    return ok;
}
