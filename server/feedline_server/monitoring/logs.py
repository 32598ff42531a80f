"""The server's log on standard error, as text or as one JSON object per line."""

import json
import logging
from datetime import datetime, timezone


class JsonFormatter(logging.Formatter):
    def __init__(self, gpu: int | None = None) -> None:
        super().__init__()
        self._origin = {} if gpu is None else {"gpu": gpu}

    def format(self, record: logging.LogRecord) -> str:
        created = datetime.fromtimestamp(record.created, timezone.utc)
        entry = {
            "time": created.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **self._origin,
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


class _WarningsFile(logging.FileHandler):
    """Writes the first of each kind of warning that Feedline's own modules log.

    Skips warnings marked `is_in_reply`, which already reach the client in a reply.
    """

    def __init__(self, path: str) -> None:
        super().__init__(path, encoding="utf-8", errors="backslashreplace")
        self._seen_templates: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (
            record.levelno == logging.WARNING
            and record.name.startswith("feedline")
            and not getattr(record, "is_in_reply", False)
            and str(record.msg) not in self._seen_templates
        ):
            self._seen_templates.add(str(record.msg))
            super().emit(record)

    def format(self, record: logging.LogRecord) -> str:
        return " ".join(record.getMessage().splitlines())


def start_logging(
    log_format: str, private_folder: str | None = None, gpu: int | None = None
) -> None:
    """`gpu` marks the lines of one process among several.

    A private server passes its folder. Its warnings then go to a file there, and only its errors
    to the trainer's terminal.
    """
    terminal = logging.StreamHandler()
    prefix = "feedline server: " if private_folder else "%(asctime)s %(levelname)s "
    text = logging.Formatter(prefix + ("" if gpu is None else f"GPU {gpu}: ") + "%(message)s")
    terminal.setFormatter(JsonFormatter(gpu) if log_format == "json" else text)
    level = logging.WARNING if private_folder else logging.INFO
    logging.basicConfig(level=level, handlers=[terminal], force=True)
    logging.captureWarnings(True)
    if private_folder:
        terminal.setLevel(logging.ERROR)
        logging.root.addHandler(_WarningsFile(f"{private_folder}/warnings"))
