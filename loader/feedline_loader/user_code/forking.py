"""The programs of the root process and of each program's parent process, which only fork."""

import ctypes
import faulthandler
import gc
import importlib
import os
import pkgutil
import resource
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any, NoReturn

from feedline_loader.user_code.commands import Fork, Kill, Load, Loaded, receive, send
from feedline_loader.user_code.datasets import LoadedDataset
from feedline_loader.user_code.names import import_own_definition
from feedline_loader.user_code.seeding import Seeder
from feedline_loader.user_code.worker import describe_error, run_worker
from feedline_protocol import pickling
from feedline_protocol.code import Owner
from feedline_protocol.errors import AccessError

ONE_THREAD = dict.fromkeys(
    (
        *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "BLIS_NUM_THREADS"),
        *("NUMEXPR_NUM_THREADS", "NUMBA_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"),
        "RAYON_NUM_THREADS",
    ),
    "1",
) | {"TOKENIZERS_PARALLELISM": "false"}
"""The variables that keep libraries from starting thread pools. There is a worker for each core."""

# These take seconds to import, and start no threads. The root imports those that the owner uses.
_PRELOADED = ("torch", "torchvision", "albumentations")
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_EXIT_SECONDS = 1.0

_libc = ctypes.CDLL(None)


def run_root(descriptor: int) -> NoReturn:
    """Fork a parent for each Load. When the server has gone, kill the whole process group."""
    try:
        os.set_inheritable(descriptor, False)
        connection = Connection(descriptor)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.enable()
        _keep_freed_memory()
        while True:
            load = receive(connection, Load)
            child_end = Connection(recv_handle(connection))
            if load.owner:
                _imitate(load.owner)
            # The kernel reaps the parents.
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
            send(connection, _fork(connection, child_end, partial(_run_parent, load=load)))
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)


def _keep_freed_memory() -> None:
    """By default glibc returns each large array to the kernel, and page faults cost much time."""
    if mallopt := getattr(_libc, "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def _imitate(owner: Owner) -> None:
    os.environ.clear()
    os.environb.update(owner.environment)
    os.environ.update(ONE_THREAD)
    sys.path[:] = map(os.fsdecode, owner.path)
    importlib.invalidate_caches()
    with suppress(OSError):
        os.chdir(owner.working_folder)
    # Importing may run a subprocess, whose exit status is lost while SIGCHLD is ignored.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for name in _PRELOADED:
        if name in owner.modules:
            # If the user's code needs the library, the parent fails in the same way and reports it.
            with suppress(Exception):
                importlib.import_module(name)


def _fork(own: Connection, child_end: Connection, run: Callable[[Connection], None]) -> int:
    """Call `run(child_end)` in a process that dies with this one. Returns its id, or -errno."""
    parent = os.getpid()
    # Otherwise the child's garbage collector would write to, and so copy, every inherited object.
    gc.freeze()
    with child_end:
        try:
            if pid := os.fork():
                return pid
        except OSError as error:
            return -(error.errno or 1)
        try:
            own.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            _libc.prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
            if os.getppid() == parent:
                run(child_end)
        except (EOFError, ConnectionError):
            pass
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)


def _run_parent(connection: Connection, load: Load) -> None:
    known = set(sys.modules)
    try:
        # Seeded, so that an object that draws while it is built is the same on every server.
        seeder = Seeder(None)
        seeder.seed(*seeder.derive([0]))
        loaded = _load(load)
        seeder = Seeder(loaded)
    except AccessError as error:
        return send(connection, Loaded(str(error), is_refused=True))
    except BaseException as error:
        return send(connection, Loaded(describe_error(error)))
    modules = [module for name, module in list(sys.modules.items()) if name not in known]
    files = [getattr(module, "__dict__", {}).get("__file__") for module in modules]
    send(connection, Loaded(files=[f for f in files if isinstance(f, str) and f.isprintable()]))
    run = partial(_start_worker, loaded=loaded, seeder=seeder)
    while True:
        command = receive(connection, Fork | Kill)
        if isinstance(command, Fork):
            send(connection, _fork(connection, Connection(recv_handle(connection)), run))
        else:
            send(connection, _kill(command.pid))


def _load(load: Load) -> Any:
    if load.pickle_path:
        with open(load.pickle_path, "rb") as file:
            loaded = pickling.load(file)
    elif load.owner:
        module, _, name = load.name.partition(":")
        loaded = getattr(importlib.import_module(module), name)
    else:
        loaded = import_own_definition(load.name)
    return pkgutil.resolve_name(load.prepare)(loaded, *load.arguments) if load.prepare else loaded


def _start_worker(connection: Connection, loaded: object, seeder: Seeder) -> None:
    # The user's module may have set these when it was imported.
    if (torch := sys.modules.get("torch")) and torch.get_num_threads() > 1:
        torch.set_num_threads(1)
    if (cv2 := sys.modules.get("cv2")) and cv2.getNumThreads() > 1:
        cv2.setNumThreads(0)
    if isinstance(loaded, LoadedDataset) and loaded.start_worker():
        seeder = Seeder(loaded)
    run_worker(connection, loaded, seeder)


def _kill(pid: int) -> int:
    """A worker is reaped only here, so its id cannot belong to another process yet."""
    deadline = time.monotonic() + _EXIT_SECONDS
    with suppress(ChildProcessError, ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
        # A process that is stuck on storage outlives even SIGKILL.
        while time.monotonic() < deadline:
            if (result := os.waitpid(pid, os.WNOHANG))[0]:
                return os.waitstatus_to_exitcode(result[1])
            time.sleep(0.001)
    return -signal.SIGKILL
