"""Limits on the size of images, records and batches, checked before memory is allocated."""

from dataclasses import dataclass

from feedline_protocol.errors import LimitError


@dataclass(frozen=True)
class DataLimits:
    max_pixels: int = 250_000_000
    max_record_bytes: int = 1 << 30
    max_batch_bytes: int = 8 << 30
    max_window_bytes: int = 4 << 30
    """For all recipes together: the stored bytes that are kept for shuffle windows."""

    def check_batch(self, rows: int, size: int) -> None:
        if size > self.max_batch_bytes:
            raise LimitError(
                f"{rows} samples would take {size:,} bytes, and the server's --max-batch-bytes "
                f"is {self.max_batch_bytes:,}. Use smaller batches, or raise the limit."
            )

    def check_pixels(self, pixels: int) -> None:
        if pixels > self.max_pixels:
            raise LimitError(
                f"The recipe makes an image of {pixels:,} pixels, and the server's --max-pixels "
                f"is {self.max_pixels:,}. Use a smaller size, or raise the limit."
            )
