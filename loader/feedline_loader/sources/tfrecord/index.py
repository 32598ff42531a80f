"""Scans a shard's headers for each record's offset, length and checksum: 20 bytes per record."""

from array import array

import numpy as np

from feedline_loader.sources.shards.index import Damage, ShardContent, ShardScan
from feedline_loader.sources.tfrecord.framing import HEADER, OVERHEAD, scan, starts_with_header


def scan_records(content: ShardContent) -> ShardScan:
    offsets, lengths, checksums, end = array("q"), array("q"), array("I"), 0
    for offset, length, checksum in scan(content.fd, content.size):
        offsets.append(offset)
        lengths.append(length)
        checksums.append(checksum)
        end = offset + length + OVERHEAD
        content.report(end)
    if end == content.size:
        damage = Damage.NONE
    elif content.size - end < HEADER.size or starts_with_header(content.read(HEADER.size, end)):
        damage = Damage.TRUNCATED
    else:
        damage = Damage.CORRUPT_LENGTH
    arrays = {
        "offsets": np.asarray(offsets, "<i8"),
        "lengths": np.asarray(lengths, "<i8"),
        "checksums": np.asarray(checksums, "<u4"),
    }
    return ShardScan(len(offsets), arrays, damage, end)
