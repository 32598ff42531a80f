"""The `feedline` command. In a client-only install, it says which extra is missing."""

import sys

from feedline_protocol.errors import FeedlineError, MissingExtraError

_SERVER_PACKAGES = {
    "PIL", "crc32c", "deflate", "google", "imagecodecs", "nvidia", "platformdirs",
    "prometheus_client", "psutil", "rich", "simplejpeg", "tifffile", "typer", "xxhash", "yaml",
}  # fmt: skip


def main() -> None:
    try:
        try:
            from feedline_server.cli import app

            app(prog_name="feedline")
        except ModuleNotFoundError as missing:
            if (missing.name or "").partition(".")[0] not in _SERVER_PACKAGES:
                raise
            feature = f"This command (lacking {missing.name})"
            raise MissingExtraError.for_feature(feature, "server") from None
    except FeedlineError as error:
        print(f"feedline: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
