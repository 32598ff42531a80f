#define _GNU_SOURCE /* memmem */
#include "headers.h"

enum { SOF0 = 0xC0, SOF2 = 0xC2, DHT = 0xC4, SOS = 0xDA, DQT = 0xDB, DRI = 0xDD };
enum { APP0 = 0xE0, APP1 = 0xE1, APP14 = 0xEE, APP15 = 0xEF, COM = 0xFE };
enum { AMBIGUOUS = -1, ABSENT = 0 };
enum { ENTRY_BYTES = 12, ORIENTATION_TAG = 274, SHORT_TYPE = 3, LAST_TYPE = 12 };

/* Returns 1 to 8, ABSENT, or AMBIGUOUS for a malformed directory, which decoders disagree on. */
static int exif_orientation(Bytes tiff) {
    static const uint8_t type_bytes[LAST_TYPE + 1] = {0, 1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8};
    bool big = STARTS_WITH(tiff, "MM\0*");
    if (tiff.size < 8 || !(big || STARTS_WITH(tiff, "II*\0"))) return AMBIGUOUS;
    uint32_t (*read16)(const uint8_t *) = big ? big16 : little16;
    uint32_t (*read32)(const uint8_t *) = big ? big32 : little32;

    size_t start = read32(tiff.data + 4);
    if (start < 8 || start > tiff.size - 2) return AMBIGUOUS;
    size_t entries = read16(tiff.data + start);
    if (entries * ENTRY_BYTES > tiff.size - start - 2) return AMBIGUOUS;

    int orientation = ABSENT;
    for (const uint8_t *entry = tiff.data + start + 2; entries--; entry += ENTRY_BYTES) {
        uint32_t type = read16(entry + 2), count = read32(entry + 4);
        if (type < 1 || type > LAST_TYPE) return AMBIGUOUS;
        uint64_t bytes = (uint64_t)count * type_bytes[type];
        if (bytes > 4 && read32(entry + 8) + bytes > tiff.size) return AMBIGUOUS;
        if (read16(entry) == ORIENTATION_TAG) {
            uint32_t value = read16(entry + 8);
            if (orientation || type != SHORT_TYPE || count != 1 || value > 8) return AMBIGUOUS;
            /* 0 is invalid but common, and Pillow and DALI both take it as upright. */
            orientation = value ? (int)value : 1;
        }
    }
    return orientation;
}

/* Pillow takes the first orientation in the XMP if EXIF has none. DALI does not read XMP. */
static bool xmp_may_turn(Bytes xmp) {
    const uint8_t *name = xmp.size ? memmem(xmp.data, xmp.size, "tiff:Orientation", 16) : NULL;
    if (!name) return false;
    Bytes value = skip(xmp, (size_t)(name - xmp.data) + 16);
    return !STARTS_WITH(value, "=\"1") && !STARTS_WITH(value, ">1");
}

/* True for 8-bit grey, and for 8-bit YCbCr with a subsampling that nvJPEG supports. */
static bool is_supported_frame(Bytes frame, Size *size) {
    if (frame.size < 9 || frame.data[0] != 8 || frame.size != 6 + 3u * frame.data[5]) return false;
    *size = (Size){.height = big16(frame.data + 1), .width = big16(frame.data + 3)};
    if (!size->height || !size->width) return false;
    if (frame.data[5] == 1) return true;
    const uint8_t *luma = frame.data + 6, *blue = luma + 3, *red = blue + 3;
    return frame.data[5] == 3 && luma[0] != 'R' && blue[1] == 0x11 && red[1] == 0x11 &&
           memchr("\x11\x21\x22\x12\x41\x42", luma[1], 6);
}

bool is_passthrough_jpeg(Bytes file, bool exif, Size *size) {
    if (file.size < 4 || !STARTS_WITH(file, "\xFF\xD8") ||
        big16(file.data + file.size - 2) != 0xFFD9)
        return false;

    Bytes rest = {file.data + 2, file.size - 4}, xmp = {NULL, 0};
    int components = 0, orientation = ABSENT;
    bool has_tables = false, has_app1 = false, is_ycbcr = true;
    for (;;) {
        if (rest.size < 4 || rest.data[0] != 0xFF) return false;
        size_t marker = rest.data[1], length = big16(rest.data + 2);
        if (length < 2 || length > rest.size - 2) return false;
        Bytes body = {rest.data + 4, length - 2};
        rest = skip(rest, 2 + length);

        if (marker == SOS) {
            break;
        } else if (marker >= SOF0 && marker <= SOF2) {
            if (components || !is_supported_frame(body, size)) return false;
            components = body.data[5];
        } else if (marker == DHT) {
            has_tables = true;
        } else if (marker == APP1) {
            if (exif && STARTS_WITH(body, "Exif\0\0")) {
                if (has_app1 || (orientation = exif_orientation(skip(body, 6))) == AMBIGUOUS)
                    return false;
            } else if (exif && STARTS_WITH(body, "http://ns.adobe.com/xap/1.0/\0")) {
                xmp = body;
            }
            has_app1 = true;
        } else if (marker == APP14) {
            if (body.size >= 12 && STARTS_WITH(body, "Adobe") && body.data[11] != 1)
                is_ycbcr = false;
        } else if (marker != DQT && marker != DRI && marker != COM &&
                   (marker < APP0 || marker > APP15)) {
            return false;
        }
    }
    if (!components || !has_tables || (components == 3 && !is_ycbcr)) return false;
    if (orientation == ABSENT && xmp_may_turn(xmp)) return false;
    if (orientation >= 5) *size = (Size){.height = size->width, .width = size->height};
    size->orientation = orientation;
    return true;
}
