/* Parses a tf.train.Example without the two copies of the image that protobuf makes.
 *
 * Only the layout that TensorFlow writes is supported. For any other payload, valid or not, the
 * caller falls back to protobuf, which alone decides what is an error.
 */
#include "read.h"

/* The tags of length-delimited fields. */
enum { FEATURES = 0x0a, ENTRY = 0x0a, KEY = 0x0a, FEATURE = 0x12, VALUE = 0x0a };
enum { ABSENT = 0, BYTES_LIST = 0x0a, FLOAT_LIST = 0x12, INT64_LIST = 0x1a };
enum { MAX_LENGTH_BYTES = 5, MAX_VARINT_BYTES = 10, INT64_BYTES = 8 };
/* Values of at least this size are returned as views of the batch's read buffer. Shorter values are
 * copied, so that keeping a name or caption does not keep that whole buffer alive. */
enum { MIN_VIEW_BYTES = 1024 };

static PyObject *from_buffer, *float32, *int64;

static Py_ssize_t size_of(Span span) { return span.end - span.at; }

static bool take_varint(Span *from, int max_bytes, uint64_t *value) {
    *value = 0;
    for (int index = 0; index < max_bytes && from->at < from->end; index++) {
        uint8_t byte = *from->at++;
        *value |= (uint64_t)(byte & 0x7f) << (7 * index);
        if (byte < 0x80) return index < MAX_VARINT_BYTES - 1 || byte <= 1;
    }
    return false;
}

static bool take_field(Span *from, int tag, Span *body) {
    uint64_t length;
    if (from->at == from->end || *from->at++ != tag) return false;
    if (!take_varint(from, MAX_LENGTH_BYTES, &length)) return false;
    if (length > (uint64_t)size_of(*from)) return false;
    *body = (Span){from->at, from->at + length};
    from->at = body->end;
    return true;
}

static bool sole_field(Span from, int tag, Span *body) {
    return take_field(&from, tag, body) && from.at == from.end;
}

static bool parse_feature(Span from, Feature *feature) {
    *feature = (Feature){ABSENT, from, 0};
    if (!size_of(from)) return true;
    int kind = feature->kind = *from.at;
    if (kind != BYTES_LIST && kind != FLOAT_LIST && kind != INT64_LIST) return false;
    if (!sole_field(from, kind, &feature->values)) return false;
    if (kind != BYTES_LIST && size_of(feature->values) &&
        !sole_field(feature->values, VALUE, &feature->values))
        return false;
    if (kind == FLOAT_LIST) return size_of(feature->values) % sizeof(float) == 0;
    for (Span rest = feature->values; size_of(rest); feature->count++) {
        Span bytes;
        uint64_t number;
        if (!(kind == BYTES_LIST ? take_field(&rest, VALUE, &bytes)
                                 : take_varint(&rest, MAX_VARINT_BYTES, &number)))
            return false;
    }
    return true;
}

static bool is_ascii(Span text) {
    uint8_t bits = 0;
    while (text.at < text.end) bits |= *text.at++;
    return bits < 0x80;
}

bool find_features(Bytes payload, const Bytes *keys, Feature *features, Py_ssize_t count) {
    Span entries, entry, key, body;
    Feature feature;
    if (!sole_field((Span){payload.data, payload.data + payload.size}, FEATURES, &entries))
        return false;
    while (size_of(entries)) {
        if (!(take_field(&entries, ENTRY, &entry) && take_field(&entry, KEY, &key) &&
              is_ascii(key) && sole_field(entry, FEATURE, &body) && parse_feature(body, &feature)))
            return false;
        for (Py_ssize_t index = 0; index < count; index++)
            if (keys[index].size == (size_t)size_of(key) &&
                !memcmp(keys[index].data, key.at, keys[index].size))
                features[index] = feature;
    }
    return true;
}

static Bytes take_value(Span *from) {
    Span value = {from->at, from->at};
    take_field(from, VALUE, &value);
    return (Bytes){value.at, (size_t)size_of(value)};
}

Bytes sole_bytes(Feature feature) {
    return feature.kind == BYTES_LIST && feature.count == 1 ? take_value(&feature.values)
                                                            : (Bytes){NULL, 0};
}

static PyObject *take_bytes(Span *from, PyObject *memory) {
    Bytes value = take_value(from);
    if (value.size >= MIN_VIEW_BYTES) return slice_of(memory, value);
    return PyBytes_FromStringAndSize((const char *)value.data, (Py_ssize_t)value.size);
}

static PyObject *bytes_value(Feature feature, PyObject *memory) {
    if (feature.count == 1) return take_bytes(&feature.values, memory);
    PyObject *list = PyList_New(feature.count);
    for (Py_ssize_t index = 0; list && index < feature.count; index++) {
        PyObject *item = take_bytes(&feature.values, memory);
        if (item)
            PyList_SET_ITEM(list, index, item);
        else
            Py_CLEAR(list);
    }
    return list;
}

static Py_ssize_t numbers_in(Feature feature) {
    if (feature.kind == FLOAT_LIST) return size_of(feature.values) / sizeof(float);
    return feature.kind == INT64_LIST ? feature.count : 0;
}

PyObject *joined_numbers(const Feature *features, Py_ssize_t rows, Py_ssize_t stride) {
    const bool floats = features->kind == FLOAT_LIST;
    const Py_ssize_t size = numbers_in(*features) * (floats ? sizeof(float) : INT64_BYTES);
    PyObject *memory = PyByteArray_FromStringAndSize(NULL, rows * size);
    if (!memory) return NULL;
    for (Py_ssize_t row = 0; row < rows; row++) {
        Feature feature = features[row * stride];
        char *out = PyByteArray_AS_STRING(memory) + row * size;
        if (floats) memcpy(out, feature.values.at, size);
        for (Py_ssize_t index = 0; index < feature.count; index++) {
            uint64_t number;
            take_varint(&feature.values, MAX_VARINT_BYTES, &number);
            memcpy(out + index * sizeof number, &number, sizeof number);
        }
    }
    PyObject *dtype = floats ? float32 : int64;
    PyObject *array = PyObject_CallFunctionObjArgs(from_buffer, memory, dtype, NULL);
    Py_DECREF(memory);
    return array;
}

bool have_one_shape(const Feature *features, Py_ssize_t rows, Py_ssize_t stride) {
    for (Py_ssize_t row = 0; row < rows; row++) {
        const Feature feature = features[row * stride];
        if (feature.kind != features->kind || numbers_in(feature) != numbers_in(*features))
            return false;
    }
    return rows && numbers_in(*features);
}

PyObject *feature_value(Feature feature, PyObject *memory) {
    if (feature.kind == ABSENT) return Py_NewRef(Py_None);
    if (feature.kind == BYTES_LIST) return bytes_value(feature, memory);
    return joined_numbers(&feature, 1, 1);
}

bool import_numpy(void) {
    PyObject *numpy = PyImport_ImportModule("numpy");
    if (!numpy) return false;
    bool found = (from_buffer = PyObject_GetAttrString(numpy, "frombuffer")) &&
                 (float32 = PyObject_CallMethod(numpy, "dtype", "s", "<f4")) &&
                 (int64 = PyObject_CallMethod(numpy, "dtype", "s", "=i8"));
    Py_DECREF(numpy);
    return found;
}
