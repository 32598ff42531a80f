"""Small tar archives, written by `tarfile`, for the cases that need exact members."""

import io
import tarfile


def tar_bytes(members, tar_format=tarfile.PAX_FORMAT):
    """`members` is a dict, or a list of pairs, of names and bytes or text."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tar_format) as archive:
        for name, content in members.items() if isinstance(members, dict) else members:
            data = content.encode() if isinstance(content, str) else content
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def numbered(count, first=0, size=0):
    """The members of samples whose "image", caption and label all say the sample's number."""
    return {
        f"{number:05}.{extension}": content
        for number in range(first, first + count)
        for extension, content in (
            ("jpg", (b"%d" % number).ljust(size)),
            ("txt", f"caption {number}"),
            ("cls", str(number)),
        )
    }
