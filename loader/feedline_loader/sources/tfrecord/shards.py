"""What a TFRecord shard looks like."""

import re

from feedline_loader.sources.shards.format import ShardFormat
from feedline_loader.sources.tfrecord.framing import HEADER, starts_with_header

TFRECORD = ShardFormat(
    name="TFRecord",
    file_name=re.compile(
        r"(\.(tfrecords?|tfrec|tfr|records?)([-_.]?\d+)?|-\d+-of-\d+)(\.(gz|gzip|zlib|zz|z))?$",
        re.IGNORECASE,
    ),
    has_signature=starts_with_header,
    signature_bytes=HEADER.size,
    signature="a record's length and checksum",
    # A truncated header is accepted if its length is plausible, which means below 4 GiB.
    may_be_empty=lambda head: len(head) < HEADER.size and not any(head[4:8]),
    has_checksums=True,
    is_scanned_whole=True,
    unit="record",
)

looks_like_tfrecord = TFRECORD.matches
