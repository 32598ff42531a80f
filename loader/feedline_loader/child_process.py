"""Calling a function in a new Python process, because a GPU's driver may crash or hang it."""

import os
import pkgutil
import signal
import subprocess
import sys
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn, get_type_hints

import msgspec

from feedline_protocol.errors import FeedlineError

_KILL_SECONDS = 5


class ChildFailed(Exception):
    """The message says whether the function raised an error, crashed or ran out of time."""


class ChildTimedOut(ChildFailed):
    """The function hung, or the machine was too busy for it."""


def call_in_child(
    function: str, arguments: Sequence[Any], seconds: float, variables: Mapping[str, str] = {}
) -> tuple[Any, str]:
    """Call "module:name". Returns its result as plain JSON values, and everything it printed.

    The arguments travel as JSON too, and are converted to the function's annotated types.
    """
    # Give the child our sys.path. With the default path, files in the working folder would shadow
    # the modules that the child imports.
    program = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import _main; _main()"
    call = msgspec.json.encode([function, arguments, seconds]).decode()
    try:
        child = subprocess.Popen(
            [sys.executable, "-c", program, call],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**os.environ, **variables},
        )
    except OSError as error:
        raise ChildFailed(f"its process could not start: {error}") from None
    try:
        reply, printed = child.communicate(timeout=seconds)
    except subprocess.TimeoutExpired:
        raise ChildTimedOut(f"it did not finish within {seconds:g} seconds") from None
    finally:
        _kill(child)
    output = printed.decode(errors="replace")
    if child.returncode < 0:
        raise ChildFailed(f"it crashed ({signal.strsignal(-child.returncode)})")
    if child.returncode or not reply:
        last_line = "".join(output.splitlines()[-1:])
        raise ChildFailed(f"it exited with status {child.returncode}: {last_line}")
    # The reply is the last line, since a library may print while Python is starting.
    result, error_text = msgspec.json.decode(reply.splitlines()[-1])
    if error_text is not None:
        raise ChildFailed(error_text)
    return result, output


def _kill(child: "subprocess.Popen[bytes]") -> None:
    child.kill()
    for pipe in filter(None, (child.stdout, child.stderr)):
        pipe.close()
    # A process that is stuck inside a driver may never exit, even when it is killed.
    with suppress(subprocess.TimeoutExpired):
        child.wait(_KILL_SECONDS)


def _main() -> NoReturn:
    import resource  # Not at the top, because `feedline doctor` imports this module on Windows too.

    name, arguments, seconds = msgspec.json.decode(sys.argv[1])
    signal.alarm(int(seconds) + _KILL_SECONDS)  # Ends a hung child whose parent has been killed.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    to_parent = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    try:
        function = pkgutil.resolve_name(name)
        types = get_type_hints(function).values()
        reply = [function(*map(msgspec.convert, arguments, types)), None]
    except FeedlineError as error:
        reply = [None, str(error)]
    except Exception as error:
        reply = [None, " ".join("".join(traceback.format_exception_only(error)).split())]
    with to_parent:
        to_parent.write(b"\n" + msgspec.json.encode(reply))
    # Skip the libraries' clean-up, which may hang after a CUDA error.
    os._exit(0)
