"""A process for each GPU, tested with real processes and sockets on fake cards."""

import json
import os
import re
import signal
import subprocess
import tempfile
import urllib.error
import urllib.request
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import zmq

from feedline import AccessError, FeedlineWarning, Loader, ServerError, presets
from feedline._transport import server_pool, session
from feedline._transport.discovery import ConnectionOptions
from feedline._transport.query import fetch_status
from feedline_protocol import framing
from feedline_protocol.messages import StatusReply
from feedline_server.monitoring.metrics import MetricsServer
from feedline_server.net.auth import Keyring
from feedline_server.net.supervisor_link import Assignment, Reply
from feedline_server.supervisor.process import SupervisedProcess
from support import fake_cards
from support.batches import fingerprints
from support.servers import FEEDLINE, Server, eventually

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")]


def loader_on(gpu, *arguments, **options):
    loader = Loader(*arguments, **options)
    loader._gpu_uuid = lambda: fake_cards.uuid_of(gpu)
    return loader


def told(caught, phrase):
    return [str(each.message) for each in caught if phrase in str(each.message)]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Group:
    """A server on both fake cards, with keys, a configuration file and metrics."""

    def __init__(self, folder, photos):
        self.folder = folder
        self.key = Keyring(folder / "keys").add_client("trainer")
        (folder / "config.toml").write_text(
            'keys = "keys"\nmetrics = 0\nthreads = 4\ncache = "2MB"\n[recipes.train]\n'
            'preset = "imagenet_train"\nsource = "."\nbatch_size = 4\nsize = 128\n'
        )
        variables = [f"{name}={value}" for name, value in fake_cards.environment(folder).items()]
        flags = "--device", "gpu:all", "--config", folder / "config.toml"
        self.server = Server(photos, *flags, prefix=["env", *variables])
        self.address = self.server.address
        self.own = re.findall(r"also listens on (\S+)", self.server.log())
        # As on Ray. Restarted processes must not need the file.
        (folder / "keys" / "server.key").unlink()

    def status(self):
        key = ConnectionOptions.from_arguments(self.address, None, 20, False, self.key).key
        return fetch_status(self.address, key, 20)

    def process(self, gpu):
        return self.status()["processes"][gpu]

    def await_serving(self):
        eventually(lambda: {each["state"] for each in self.status()["processes"]} == {"serving"})

    def get(self, path):
        url = re.search(r"Metrics at (\S+)/metrics", self.server.log())[1]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(url + path, timeout=20) as response:
                return response.read().decode()
        except urllib.error.HTTPError as error:
            with error:
                return f"{error.code} {error.read().decode()}"


@pytest.fixture(scope="module")
def running_group(tmp_path_factory, photos):
    group = Group(tmp_path_factory.mktemp("cards"), photos)
    with group.server:
        yield group


@pytest.fixture
def group(running_group):
    running_group.await_serving()
    return running_group


@pytest.fixture
def cards(tmp_path, monkeypatch):
    for name, value in fake_cards.environment(tmp_path).items():
        monkeypatch.setenv(name, value)
    return tmp_path


@pytest.fixture(scope="module")
def recipe(photos):
    return presets.imagenet_train(photos, batch_size=4, size=128)


@pytest.fixture(scope="module")
def expected(recipe, server):
    with Loader(recipe, server, repeat=3) as loader:
        return fingerprints(loader)


@pytest.fixture(autouse=True)
def patient_clients(monkeypatch):
    """On a busy machine, a loader must not start without its own process."""
    monkeypatch.setattr(server_pool, "_OPENING_SERVER_GRACE_SECONDS", 30)
    monkeypatch.setattr(server_pool, "_SILENT_SERVER_GRACE_SECONDS", 30)


def test_each_trainer_is_served_from_its_own_card_and_warned_once(group, expected, monkeypatch):
    monkeypatch.setattr(server_pool, "_server_warnings_issued", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FeedlineWarning)
        for gpu in (0, 1):
            with loader_on(gpu, "train", group.address, key=group.key, repeat=3) as loader:
                assert fingerprints(loader) == expected
                assert loader.stats()["batches_by_server"] == {group.own[gpu]: 18}
                assert loader.stats()["transport"] == "shared memory"
    assert told(caught, fake_cards.WARNING) == [f"Server at {group.address}: {fake_cards.WARNING}"]


def test_a_trainer_with_no_gpu_is_served_by_local_rank(group, recipe, monkeypatch):
    for name, value in {"RANK": 1, "LOCAL_RANK": 1, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}.items():
        monkeypatch.setenv(name, str(value))
    with Loader(recipe, group.address, key=group.key) as loader:
        assert len(list(loader)) == 3
        assert loader.stats()["batches_by_server"] == {group.own[1]: 3}


def test_a_client_that_knows_nothing_of_processes_is_served(group, recipe, expected, monkeypatch):
    monkeypatch.setattr(server_pool, "choose_processes", lambda *_: [])
    with Loader(recipe, group.address, key=group.key, repeat=3) as loader:
        assert fingerprints(loader) == expected
        assert loader.stats()["batches_by_server"] == {group.address: 18}


def test_a_trainer_that_reaches_only_the_servers_port_is_served_and_told(
    group, recipe, expected, monkeypatch
):
    monkeypatch.setattr(server_pool, "_SILENT_SERVER_GRACE_SECONDS", 0.1)
    monkeypatch.setattr(server_pool, "address_of", lambda *_: f"ipc://{group.folder}/closed")
    with loader_on(1, recipe, group.address, key=group.key, repeat=3) as loader:
        with pytest.warns(FeedlineWarning, match="--first-gpu-port"):
            len(loader)
        assert fingerprints(loader) == expected


def test_another_server_at_the_port_of_a_process_is_not_used(
    photos, cards, recipe, server, monkeypatch
):
    monkeypatch.setattr(server_pool, "address_of", lambda *_: server)
    with (
        Server(photos, "--device", "gpu:0,0") as wanted,
        loader_on(0, recipe, wanted.address) as loader,
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always", FeedlineWarning)
        list(loader)
        assert loader.stats()["batches_by_server"] == {wanted.address: 6}
        eventually(lambda: list(loader) and told(caught, "It is not a process of the server at"))


@pytest.mark.parametrize("gpu", [0, 1])
def test_a_process_requires_a_key_at_its_own_address(group, gpu):
    with pytest.raises(AccessError, match="It wants a key"):
        fetch_status(group.own[gpu], None, 20)


def test_a_query_is_repeated_if_the_process_that_took_it_dies():
    with (
        tempfile.TemporaryDirectory() as folder,
        zmq.Context() as context,
        ThreadPoolExecutor() as pool,
    ):
        status = pool.submit(fetch_status, f"ipc://{folder}/s", None, 20)
        for answers in (False, True):
            with context.socket(zmq.ROUTER) as process:
                process.rcvtimeo = 20_000
                process.bind(f"ipc://{folder}/s")
                route, *_ = process.recv_multipart()
                if answers:
                    process.send_multipart([route, *framing.encode(StatusReply(1, {"up": 1}))])
                    assert status.result() == {"up": 1}


def test_status_and_metrics_show_one_server_whose_limits_are_divided(group):
    command = [*FEEDLINE, "status", "--server", group.address, "--key", group.key]
    output = subprocess.check_output(command, text=True)
    assert "fake-gpu:0+fake-gpu:1 on 4 threads" in output
    assert re.search(r"^1 +serving +\d+", output, re.MULTILINE)
    assert group.status()["cache"]["capacity"] == 2 << 20
    assert "GPU 1: Engine fake-gpu:1 on 2 threads" in group.server.log()
    assert group.get("/healthz") == "ok\n"
    assert 'feedline_gpu_up{gpu="1"} 1.0' in group.get("/metrics")


def test_a_lost_gpu_costs_no_sample_and_its_trainer_returns_to_it(group, recipe, expected):
    before = group.process(0)
    with loader_on(0, recipe, group.address, key=group.key, repeat=3, prefetch=2) as loader:
        batches = iter(loader)
        delivered = fingerprints(next(batches) for _ in range(4))
        (group.folder / "lose-0").touch()
        with pytest.warns(FeedlineWarning, match="lost its GPU .CUDA_ERROR_ILLEGAL_ADDRESS"):
            assert delivered + fingerprints(batches) == expected
        eventually(lambda: group.process(0)["restarts"] == before["restarts"] + 1)
        assert "The process of GPU 0 lost its GPU. It is started again" in group.server.log()

        def batches_from_own_card():
            list(loader)
            return loader.stats()["batches_by_server"][group.own[0]]

        so_far = loader.stats()["batches_by_server"][group.own[0]]
        eventually(lambda: batches_from_own_card() > so_far)


def test_the_others_serve_while_a_killed_process_keeps_crashing(group, recipe, expected):
    with loader_on(1, recipe, group.address, key=group.key, repeat=3, prefetch=2) as loader:
        batches = iter(loader)
        delivered = fingerprints(next(batches) for _ in range(4))
        served = group.status()["samples_served"]
        (group.folder / "crash-1").touch()
        os.kill(group.process(1)["pid"], signal.SIGKILL)
        assert delivered + fingerprints(batches) == expected
    eventually(lambda: re.search(r"GPU 1 was ended by signal 9.* in 1 seconds", group.server.log()))
    assert group.status()["samples_served"] >= served
    assert group.get("/healthz") == "ok\n"
    assert 'feedline_gpu_up{gpu="1"} 0.0' in group.get("/metrics")
    (group.folder / "crash-1").unlink()
    group.await_serving()
    for child in psutil.Process(group.server.process.pid).children():
        child.kill()
    eventually(lambda: group.get("/healthz") == "503 down\n")


@pytest.mark.parametrize(
    ("fault", "reason"), [("crash-1", "ended by signal 9"), ("refuse-1", "the fake check failed")]
)
def test_a_process_that_cannot_start_fails_the_command(cards, fault, reason):
    (cards / fault).touch()
    with tempfile.TemporaryDirectory() as folder:
        command = [*FEEDLINE, "serve", "--device", "gpu:0,1", "--bind", f"ipc://{folder}/s"]
        # This returns only once every process has closed the pipes, so none is left.
        result = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert list(Path(folder).iterdir()) == []
    assert (result.returncode, result.stdout) == (2, "")
    assert re.search(f"feedline: The process of GPU 1 .*{reason}", result.stderr)
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGKILL, -9)])
def test_no_process_outlives_the_supervisor(cards, photos, recipe, number, status):
    with tempfile.TemporaryDirectory() as folder:
        flags = "--device", "gpu:0,1", "--socket-dir", folder, "--log-format", "json"
        with (
            Server(photos, *flags, bind=f"ipc://{folder}/s") as server,
            loader_on(1, recipe, server.address) as loader,
        ):
            next(iter(loader))
            assert loader.stats()["batches_by_server"] == {f"{server.address}.gpu1": 1}
            assert loader.stats()["transport"] == "shared memory"
            children = psutil.Process(server.process.pid).children(recursive=True)
            assert len(children) == 2
            server.process.send_signal(number)
            assert server.process.wait(30) == status
            eventually(lambda: all(map(has_ended, children)))
            if number == signal.SIGTERM:
                lines = list(map(json.loads, server.log().splitlines()))
                drained = {line["gpu"] for line in lines if line["message"].startswith("Draining")}
                assert drained == {0, 1}
                assert list(Path(folder).iterdir()) == []


def test_a_server_that_lost_its_gpu_is_unhealthy():
    with closing(MetricsServer("127.0.0.1", 0)) as metrics:
        metrics.update({"draining": True, "failure": "gpu lost"})
        assert metrics.health() == "gpu lost"


def test_a_process_that_hangs_is_killed():
    assignment = Assignment(0, {"device": "cpu"}, {}, None, {}, (), "", None)
    with closing(SupervisedProcess(assignment, lambda: Reply(None, False))) as process:

        def state_after(seconds):
            process.watch(seconds)
            return process.state

        process.start()
        eventually(lambda: state_after(0) == "serving")
        os.kill(process.describe()["pid"], signal.SIGSTOP)
        eventually(lambda: state_after(11) == "stuck")
        eventually(lambda: state_after(11) == "down")
        assert "ended by signal 9" in process.error


def test_a_private_server_follows_the_trainers_gpu_and_is_restarted_when_it_loses_it(
    cards, recipe, expected, monkeypatch
):
    with loader_on(1, recipe, repeat=3, prefetch=2) as loader:
        batches = iter(loader)
        delivered = fingerprints(next(batches) for _ in range(4))
        (cards / "lose-1").touch()
        with pytest.warns(FeedlineWarning, match="ended with status 3, and is started again"):
            assert delivered + fingerprints(batches) == expected
        assert (
            fetch_status(*loader.stats()["batches_by_server"], None, 20)["engine"] == "fake-gpu:1"
        )
        # A batch that loses the GPU each time is not resent forever.
        monkeypatch.setattr(session, "_MAX_GPU_LOSSES", 1)
        (cards / "lose-always").touch()
        with pytest.raises(ServerError, match=r"during the same batch.*ILLEGAL_ADDRESS"):
            list(loader)


def test_a_private_server_is_shared_with_a_later_loader_that_names_its_gpu(cards, recipe):
    with Loader(recipe) as unnamed, loader_on(0, recipe) as named:
        assert len(list(unnamed)) == len(list(named))
        assert named.stats()["batches_by_server"] == unnamed.stats()["batches_by_server"]
