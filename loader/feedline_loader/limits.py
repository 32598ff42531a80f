"""Bounds on what data may cost. Each is checked before the memory is taken."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DataLimits:
    max_pixels: int = 250_000_000
    max_record_bytes: int = 1 << 30
    max_batch_bytes: int = 8 << 30
