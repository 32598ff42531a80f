import itertools
import math
import shutil
import signal
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from feedline import FeedlineWarning, Loader, ServerUnavailableError, StateError, presets
from feedline._transport import session
from feedline._transport.server_pool import LOST_AFTER_SECONDS, ServerPool
from feedline_protocol import messages
from support.batches import fingerprints
from support.relay import Relay
from support.servers import Server, eventually

pytestmark = pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")


@pytest.fixture(scope="module")
def running():
    with Server("/", "--engine", "tuned", "--threads", 1) as own:
        yield own


@pytest.fixture
def victim(running):
    """A second server, which a test may kill or freeze."""
    yield running
    running.process.send_signal(signal.SIGCONT)
    if running.process.poll() is not None:
        running.start()


@pytest.fixture
def recipe(photos):
    return presets.imagenet_train(photos, batch_size=2, size=64)


def served_by(loader, address):
    return loader.stats()["batches_by_server"].get(address, 0)


def take_until(condition, batches, got):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        got += fingerprints([next(batches)])
        time.sleep(0.02)


def take(count, batches):
    return fingerprints(itertools.islice(batches, count))


def has_warned(caught, message):
    return any(message in str(warning.message) for warning in caught)


@contextmanager
def after_warning(message, action):
    """The block must warn with `message`. `action` runs on another thread once it has."""

    def act():
        try:
            eventually(lambda: has_warned(caught, message), 120)
        finally:
            action()

    with warnings.catch_warnings(record=True) as caught, ThreadPoolExecutor(1) as executor:
        warnings.simplefilter("always", FeedlineWarning)
        acted = executor.submit(act)
        yield
    acted.result()


def assert_undisturbed(got, recipe, server):
    with Loader(recipe, server, repeat=None) as undisturbed:
        assert got == take(len(got) // recipe.batch_size, undisturbed)


def test_a_killed_server_is_waited_for_and_then_gives_the_same_batches(recipe, victim, server):
    loaders = [Loader(recipe, victim.address, shared_memory=shared) for shared in (True, False)]
    passes = [iter(loader) for loader in loaders]
    heads = [[next(batches), next(batches)] for batches in passes]
    victim.kill()
    with after_warning(f"{victim.address}. Waiting up to 60 seconds", victim.start):
        runs = [fingerprints([*head, *rest]) for head, rest in zip(heads, passes, strict=True)]
    assert runs == [fingerprints(Loader(recipe, server))] * 2
    assert [loader.stats()["transport"] for loader in loaders] == ["shared memory", "frames"]


def test_a_blocked_socket_thread_is_not_reported_as_a_silent_server(recipe, server, monkeypatch):
    run = ServerPool._run

    def run_late(pool):
        time.sleep(2)  # As when garbage collection runs a slow finalizer on this thread.
        run(pool)

    monkeypatch.setattr(ServerPool, "_run", run_late)
    with warnings.catch_warnings(), Loader(recipe, server) as loader:
        warnings.filterwarnings("error", "No server answers")
        assert len(loader) == 12


def test_with_no_server_left_it_raises_and_the_next_pass_continues(recipe, victim, server):
    with Loader(recipe, victim.address, timeout=3, prefetch=0) as loader:
        batches = iter(loader)
        got = take(5, batches)
        victim.process.send_signal(signal.SIGSTOP)
        with pytest.raises(ServerUnavailableError, match=f"{victim.address} for 3 seconds"):
            next(batches)
        victim.process.send_signal(signal.SIGCONT)
        got += fingerprints(loader)
    assert got == fingerprints(Loader(recipe, server))


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_work_moves_off_a_lost_server_which_is_taken_back(recipe, victim, server, fault, recwarn):
    with Loader(recipe, [victim.address, server], repeat=None) as loader:
        batches, got = iter(loader), []
        take_until(lambda: served_by(loader, victim.address) > 3, batches, got)
        victim.kill() if fault == "kill" else victim.process.send_signal(signal.SIGSTOP)
        message = f"{victim.address} has stopped answering"
        take_until(lambda: has_warned(recwarn, message), batches, got)
        got += take(20, batches)
        before = served_by(loader, victim.address)
        victim.start() if fault == "kill" else victim.process.send_signal(signal.SIGCONT)
        take_until(lambda: served_by(loader, victim.address) > before + 5, batches, got)
    assert_undisturbed(got, recipe, server)


def test_the_timeout_does_not_run_while_the_trainer_is_busy(recipe, victim):
    with Loader(recipe, victim.address, timeout=2, prefetch=0) as loader:
        batches = iter(loader)
        next(batches)
        victim.process.send_signal(signal.SIGSTOP)
        time.sleep(LOST_AFTER_SECONDS + 1)
        started = time.monotonic()
        with pytest.raises(ServerUnavailableError):
            next(batches)
        assert time.monotonic() - started >= 2


def test_a_slow_server_gets_less_of_the_work(recipe, server):
    with Relay(server, 0.005) as quick, Relay(server, 0.25) as slow:
        with Loader(recipe, [slow.address, quick.address], repeat=None) as loader:
            got = take(100, loader)
        assert 0 < served_by(loader, slow.address) < served_by(loader, quick.address) / 3
    assert_undisturbed(got, recipe, server)


def test_a_server_that_answers_but_gives_no_batches_is_worked_around(recipe, server):
    with Relay(server) as stuck, Loader(recipe, [stuck.address, server], repeat=None) as loader:
        assert_undisturbed(take(40, loader), recipe, server)


def test_a_lone_server_that_is_slower_than_the_timeout_is_waited_for(recipe, server):
    with Relay(server, 0) as slow, Loader(recipe, slow.address, timeout=1, prefetch=0) as loader:
        len(loader)
        slow.seconds = math.inf
        with after_warning("given no batch for 1 seconds", slow.stop_delaying):
            assert_undisturbed(take(1, loader), recipe, server)


def test_cancelled_batches_that_fill_the_servers_limit_are_waited_out(photos):
    recipe = presets.imagenet_train(photos, batch_size=24, size=256)
    with Server("/", "--threads", 1, "--max-open-requests", 1) as own:
        loader = Loader(recipe, own.address, repeat=None)
        for _ in range(5):
            assert sorted(next(iter(loader)).ids) == list(range(24))


@pytest.mark.parametrize("read", [Loader.peek, lambda loader: loader.sample(0)])
def test_a_single_read_that_is_interrupted_withdraws_its_request(recipe, victim, monkeypatch, read):
    requests = []

    def interrupt(pool, future):
        requests.append(future)
        raise KeyboardInterrupt

    with Loader(recipe, victim.address) as loader:
        len(loader)
        victim.process.send_signal(signal.SIGSTOP)
        monkeypatch.setattr(ServerPool, "wait", interrupt)
        with pytest.raises(KeyboardInterrupt):
            read(loader)
        assert [each.cancelled() for each in requests] == [True]


def test_servers_with_other_engines_cause_a_warning(recipe, server, graph_server):
    with pytest.warns(FeedlineWarning, match="different engines"):
        Loader(recipe, [server, graph_server]).sample(0)


def test_a_server_with_other_data_is_refused_at_the_start_and_left_out_later(
    photos, server, tmp_path, monkeypatch, recwarn
):
    monkeypatch.setattr(session, "_RETRY_AFTER_ERROR_SECONDS", 0.3)
    recipe = presets.imagenet_train(str(photos.relative_to("/")), batch_size=2, size=32)
    copy = shutil.copytree(photos, tmp_path / photos.relative_to("/"))
    with Server(tmp_path, "--engine", "tuned", "--threads", 1) as other:
        extra_file = copy / "class0" / "extra.jpg"
        shutil.copy(next(copy.glob("*/*.jpg")), extra_file)
        with pytest.raises(StateError, match=r"has other data: the data set has 2[45] samples"):
            len(Loader(recipe, [server, other.address]))

        other.process.send_signal(signal.SIGSTOP)
        # Opening takes longer than the pause between tries, as a scan does.
        with (
            Relay(other.address, 0.8, messages.Opened) as late,
            Loader(recipe, [server, late.address], repeat=None) as loader,
        ):
            batches = iter(loader)
            got = take(2, batches)
            other.process.send_signal(signal.SIGCONT)
            message = "25 samples there and 24 where the run began. It is not used"
            take_until(lambda: has_warned(recwarn, message), batches, got)
            got += take(20, batches)
            assert served_by(loader, late.address) == 0

            extra_file.unlink()
            take_until(lambda: served_by(loader, late.address), batches, got)
    assert_undisturbed(got, recipe, server)
