#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

void prepare_checksums(void);

/* Read one framed record. True only if it is whole and sound and its payload has `checksum`.
 * Always false on a CPU without the CRC32C instruction. */
bool read_sound_record(int handle, int64_t offset, uint8_t *record, size_t size, uint32_t checksum);
