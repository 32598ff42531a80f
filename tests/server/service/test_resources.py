"""A server that is short of something refuses newcomers, and keeps serving its clients."""

import resource
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

from feedline import LimitError, Loader, presets
from feedline_protocol import messages
from feedline_server.service.budget import Budget
from support.batches import fingerprints
from support.images import write_class_folders
from support.servers import Server, eventually
from support.shared import REPOSITORY
from support.wire import Peer, fetch

pytestmark = pytest.mark.slow

# Runs the server's command. Files in its first argument stand in for the state of the machine.
LAUNCHER = """
import os, runpy, sys, time
from pathlib import Path
from feedline_loader.sources.files.source import FileSource
from feedline_server.service import budget

controls, sys.argv = Path(sys.argv[1]), sys.argv[4:]

def stall(source, ids, columns, read=FileSource.read):
    while b"stalling" in source._folder and (controls / "stall").exists():
        time.sleep(0.05)
    return read(source, ids, columns)

def override(name):
    real, file = getattr(budget, name), controls / name
    setattr(budget, name, lambda *a: int(file.read_text()) if file.exists() else real(*a))

FileSource.read = stall
override("free_bytes")
override("spare_threads")
runpy.run_module("feedline_server", run_name="__main__")
"""


@pytest.fixture(scope="module")
def controls(tmp_path_factory):
    return tmp_path_factory.mktemp("controls")


@pytest.fixture(scope="module")
def running(controls):
    prefix = ["prlimit", "--nofile=128:256", sys.executable, "-c", LAUNCHER, controls]
    with Server("/", "--threads", 1, "--metrics", 0, prefix=prefix) as running:
        yield running


@pytest.fixture
def small(running, controls):
    yield running
    for file in controls.iterdir():
        file.unlink()
    eventually(lambda: not running.status()["clients"])
    assert "Traceback" not in running.log()


def recipe_of(folder, **options):
    return presets.imagenet_train(folder, **{"batch_size": 4, "size": 80} | options)


def epoch(recipe, server):
    with Loader(recipe, server.address) as loader:
        return fingerprints(loader)


@contextmanager
def free_descriptors(server, count):
    limits = resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
    soft = count and psutil.Process(server.process.pid).num_fds() + count
    # Linux's poll() fails if it is given more descriptors than the limit.
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (max(soft, 8), limits[1]))
    try:
        yield
    finally:
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, limits)


def test_the_first_large_reply_needs_no_new_descriptors(small, photos):
    """This must be the server's first batch, because pyzmq sets up zero-copy sending only once."""
    with Peer(small.address) as peer:
        peer.open(recipe_of(photos))
        with free_descriptors(small, 2):
            assert isinstance(peer.ask(fetch(range(4))), messages.BatchReply)


def test_a_batch_waits_while_no_descriptor_is_free(small, photos):
    with Peer(small.address) as peer:
        peer.open(recipe_of(photos))
        with free_descriptors(small, 0):
            peer.send(fetch(range(4)))
            # Long enough for the server's housekeeping to run.
            assert not peer.socket.poll(800)
            assert isinstance(peer.ask(messages.Ping(4)), messages.Pong)
        assert isinstance(peer.receive(), messages.BatchReply)


def test_the_hard_limit_decides_how_many_clients_are_admitted(small):
    with ExitStack() as stack:
        peers = [Peer(small.address) for _ in range(43)]
        for peer in peers:
            stack.enter_context(peer.socket)
        *admitted, refused = [peer.ask(messages.Hello(1)) for peer in peers]
        assert all(isinstance(reply, messages.Welcome) for reply in admitted)
        assert refused.kind == "LimitError"
        assert "256 open files" in refused.message
        peers[0].socket.close()
        eventually(lambda: isinstance(peers[-1].ask(messages.Hello(2)), messages.Welcome))


def test_batches_that_a_client_keeps_take_no_descriptors(small, photos):
    with Loader(recipe_of(photos), small.address, repeat=8) as loader:
        len(loader)
        before = psutil.Process(small.process.pid).num_fds()
        kept = list(loader)
        assert small.status()["shared_memory_bytes"] > len(kept) * kept[0]["image"].nbytes / 2
        assert psutil.Process(small.process.pid).num_fds() < before + 10


def test_silent_connections_are_cut_and_clients_are_not(small, photos):
    metrics_port = int(small.log().partition("/metrics")[0].rpartition(":")[2])
    with Peer(small.address) as peer, ExitStack() as stack:
        channel_address = "\0" + peer.ask(messages.Hello(1)).slot_socket[1:]
        peer.open(recipe_of(photos))
        for family, kind, address, count in [
            (socket.AF_INET, socket.SOCK_STREAM, int(small.address.rpartition(":")[2]), 400),
            (socket.AF_UNIX, socket.SOCK_SEQPACKET, channel_address, 100),
            (socket.AF_INET, socket.SOCK_STREAM, metrics_port, 12),
        ]:
            silent = [stack.enter_context(socket.socket(family, kind)) for _ in range(count)]
            for connection in silent:
                connection.connect(("127.0.0.1", address) if family == socket.AF_INET else address)
            # Shorter than the timeouts that would close the connection in any case.
            silent[0].settimeout(4)
            with suppress(ConnectionResetError):
                while silent[0].recv(100):
                    pass
        eventually(lambda: psutil.Process(small.process.pid).num_fds() < 160, seconds=20)
        assert isinstance(peer.ask(fetch(range(4))), messages.BatchReply)
        assert len(epoch(recipe_of(photos), small)) == 24


@pytest.mark.parametrize(
    ("reading", "value", "remedy"),
    [("spare_threads", 3, "ulimit -u"), ("free_bytes", 100 << 20, "more memory")],
)
def test_a_shortage_refuses_only_the_newcomer(small, controls, photos, reading, value, remedy):
    with Peer(small.address) as peer:
        peer.open(recipe_of(photos))
        (controls / reading).write_text(str(value))
        with pytest.raises(LimitError, match=remedy):
            epoch(recipe_of(photos), small)
        assert isinstance(peer.ask(fetch(range(4))), messages.BatchReply)


def test_memory_is_set_aside_for_clients_that_have_no_batch_yet(small, controls, photos):
    (controls / "free_bytes").write_text(str(1 << 30))
    # A batch holds at most the 24 photos, so two batches take 302 MB.
    large = recipe_of(photos, batch_size=1000, size=724)
    with ExitStack() as stack:
        replies = [stack.enter_context(Peer(small.address)).open(large) for _ in range(4)]
    assert [type(reply) for reply in replies] == [messages.Opened] * 3 + [messages.Failure]


def test_stalled_storage_holds_up_no_client_of_other_data(small, controls, photos, tmp_path):
    write_class_folders(tmp_path / "stalling")
    with ExitStack() as stack:
        stalled = [stack.enter_context(Peer(small.address)) for _ in range(20)]
        for seed, peer in enumerate(stalled):
            peer.open(recipe_of(tmp_path / "stalling", seed=seed % 2, size=16))
        (controls / "stall").touch()
        for peer in stalled:
            for id in range(3, 7):
                peer.send(fetch([id], id))
        eventually(lambda: sum(c["open_requests"] for c in small.status()["clients"]) == 80)
        assert len(epoch(recipe_of(photos), small)) == 24
        assert not any(peer.socket.poll(0) for peer in stalled)
        # The first client's reads have started, and others that share its batches wait for them.
        stalled[0].send(messages.Close(7))
        (controls / "stall").unlink()
        replies = [peer.receive() for peer in stalled[1:] for _ in range(4)]
        assert all(isinstance(reply, messages.BatchReply) for reply in replies)


def test_scans_of_different_sources_wait_for_room_and_say_so():
    budget, waiting = Budget(engine_threads=1), threading.Event()

    def scan(source):
        with budget.scanning(source, lambda count: waiting.set()):
            pass

    with ThreadPoolExecutor(1) as pool:
        with ExitStack() as stack:
            for source in range(budget.max_scans):
                stack.enter_context(budget.scanning(source, pytest.fail))
            pool.submit(scan, 0).result(30)
            assert not waiting.is_set()
            late = pool.submit(scan, "late")
            assert waiting.wait(30)
            assert not late.done()
        late.result(30)


def test_a_crowd_at_a_low_limit_is_served_or_refused():
    command = [sys.executable, REPOSITORY / "benchmarks/crowd.py", "--transport", "ipc"]
    command += ["--open-files", "256", "--clients", "50"]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "all at once: 42 served, 8 refused" in run.stdout
