"""The program of a worker process: run a task on each item that the server sends."""

import os
import pkgutil
import resource
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import Any

import numpy as np

from feedline_loader.open_files import count_open_files
from feedline_loader.user_code.buffers import Buffer
from feedline_loader.user_code.commands import Done, Run, receive, send
from feedline_loader.user_code.seeding import Seeder
from feedline_protocol.errors import SampleError
from feedline_protocol.framing import sendable

_MAX_TRACEBACK_CHARACTERS = 8000
_MAX_OPEN_FILES = 4096
_OWN_FOLDER = str(Path(__file__).parents[1]) + os.sep


def run_worker(connection: Connection, loaded: object, seeder: Seeder) -> None:
    """Returns when the server closes the connection, by raising EOFError."""
    buffers: dict[int, Buffer] = {}
    initial_memory = _private_memory()
    max_files = min(_MAX_OPEN_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
    while True:
        run = receive(connection, Run)
        cpu_before = time.process_time()
        if run.buffer not in buffers:
            buffers[run.buffer] = Buffer(recv_handle(connection))
        buffer = buffers[run.buffer]
        results, errors = _run_items(run, buffer, loaded, seeder)
        has_many_files = count_open_files() > max_files
        growth = _private_memory() - initial_memory
        cpu_seconds = time.process_time() - cpu_before
        send(connection, Done(results, errors, buffer.used, growth, has_many_files, cpu_seconds))


def describe_error(error: BaseException) -> str:
    """The error's text, and then its traceback from the first frame of the user's code on."""
    if type(error) is SampleError:
        return sendable(str(error))
    frames = error.__traceback__
    while frames and _is_own_file(frames.tb_frame.f_code.co_filename):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    if frames is not None:
        summary = traceback.format_exception_only(error)[0].splitlines()[0][:300]
        text = f"{summary}\n{text[-_MAX_TRACEBACK_CHARACTERS:]}"
    return sendable(text[: 2 * _MAX_TRACEBACK_CHARACTERS])


def _is_own_file(name: str) -> bool:
    return name.startswith((_OWN_FOLDER, "<frozen ")) or name.endswith("importlib/__init__.py")


def _run_items(
    run: Run, buffer: Buffer, loaded: object, seeder: Seeder
) -> tuple[list[bytes], dict[int, str]]:
    task = partial(pkgutil.resolve_name(run.task), loaded)
    buffer.used = run.used
    encode: Callable[[Any], Any] = buffer.write
    if run.combine:
        task, encode = partial(task, run.combine.argument), _unchanged
    # The items of a combined run are small. Decoding them between samples would take longer.
    decoded = buffer.read(run.items, copy=True) if run.combine else None
    results, errors = [], dict[int, str]()
    for index, (item, seeds) in enumerate(zip(run.items, seeder.derive(run.seeds), strict=True)):
        buffer.running_item = index
        while True:
            seeder.seed(seeds)
            try:
                # The item is copied, because the user's code may change it or keep it.
                value = decoded[index] if decoded else buffer.read([item], copy=True)[0]
                result = encode(task(value))
                errors.pop(index, None)
            except BaseException as error:
                result, errors[index] = encode(None), describe_error(error)
            # A library that the task has just imported was not seeded, so run the item again.
            if not seeder.update():
                break
        results.append(result)
    buffer.running_item = -1
    if run.combine:
        results = [_combine(pkgutil.resolve_name(run.combine.function), results, errors, buffer)]
    return results, errors


def _unchanged(value: Any) -> Any:
    return value


def _combine(
    combine: Callable[..., Any], values: list[Any], errors: dict[int, str], buffer: Buffer
) -> bytes:
    """Adds the values that cannot be combined to `errors`."""
    good = {index: value for index, value in enumerate(values) if index not in errors}
    with suppress(Exception):
        return buffer.write(combine(list(good.values()), buffer.allocate))
    for index, value in list(good.items()):
        try:
            combine([value], partial(np.empty, dtype=np.uint8))
        except Exception as error:
            errors[index] = describe_error(error)
            del good[index]
    return buffer.write(combine(list(good.values()), buffer.allocate))


def _private_memory() -> int:
    with open("/proc/self/statm", "rb", buffering=0) as file:
        _, resident, shared, *_ = map(int, file.read().split())
    return (resident - shared) * resource.getpagesize()
