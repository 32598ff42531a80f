"""Which GPUs get a process, where the processes listen, and which ones a rank uses."""

from contextlib import closing

import pytest

from feedline import ServerError
from feedline._distributed.ranks import Ranks
from feedline._transport.gpu_processes import address_of, choose_processes
from feedline_loader.engines import cuda_driver
from feedline_protocol.backoff import Backoff
from feedline_protocol.messages import GpuProcess
from feedline_server.net.listeners import Listeners
from feedline_server.options import ServerOptions
from feedline_server.private import _choose_device
from feedline_server.supervisor.plan import find_gpus, options_for
from support.fake_cards import FakeCard, uuid_of


@pytest.fixture
def three_cards(monkeypatch):
    monkeypatch.setattr(cuda_driver, "count_gpus", lambda: 3)
    monkeypatch.setattr(cuda_driver, "Gpu", FakeCard)


def test_only_a_list_of_gpus_or_all_gets_a_supervisor(three_cards):
    assert [find_gpus(device) for device in ("cpu", "auto", "gpu", "gpu:1")] == [None] * 4
    assert list(find_gpus("gpu:all")) == [0, 1, 2]
    assert find_gpus("gpu:2,0,2") == {0: uuid_of(0), 2: uuid_of(2)}
    assert list(find_gpus("auto:1,3,4")) == [0, 1]
    with pytest.raises(ServerError, match=r"reports 3 GPUs.*use --device cpu"):
        find_gpus("gpu:0,3")


def test_threads_and_memory_are_divided_and_shared_files_are_not():
    given = {"device": "gpu:all", "threads": 9, "cache": "4GB", "disk_cache": "8GB"}
    share = options_for(ServerOptions.from_mapping(given), gpu=3, processes=4)
    assert share == ServerOptions.from_mapping(
        given
        | {"device": "gpu:3", "threads": 2, "cache": "1GB", "decode_memory": "128MB"}
        | {"share_window": "256MB", "shared_memory": "4GB"}
    )


@pytest.mark.parametrize(
    ("given", "trainer", "device"),
    [
        (None, uuid_of(2), "auto:2"),
        ("gpu", uuid_of(2), "gpu:2"),
        ("gpu:0", uuid_of(2), "gpu:0"),
        ("cpu", uuid_of(2), "cpu"),
        (None, uuid_of(7), "auto:1"),
        (None, None, "auto:1"),
    ],
)
def test_a_private_server_takes_the_trainers_gpu_by_default(three_cards, given, trainer, device):
    assert _choose_device(given, trainer, local_rank=1) == device


@pytest.mark.parametrize(
    ("gpu", "local_rank", "local_size", "chosen"),
    [(2, 0, 4, [2]), (9, 3, 4, [3]), (9, 5, 8, [1]), (9, 1, 2, [1, 3]), (9, 0, 1, [0, 1, 2, 3])],
)
def test_a_rank_uses_its_own_card_or_else_its_share(gpu, local_rank, local_size, chosen):
    processes = [GpuProcess(uuid_of(index), index, "") for index in range(4)]
    share = choose_processes(processes, uuid_of(gpu), Ranks(local_rank, local_size))
    assert [process.port for process in share] == chosen


def test_a_client_can_work_out_each_address_of_a_process():
    options = ServerOptions(bind=("tcp://lo:*", "tcp://localhost:*", "tcp://127.0.0.2:0"))
    with closing(Listeners(options)) as listeners:
        shared = listeners.open_shared()
        process, own = listeners.open_own(shared, 0, uuid_of(0), 0)
        assert len(own) == 2
        assert {address_of(process, address) for address in shared} == set(own)
        with pytest.raises(ServerError, match=r"in use.*Choose another --first-gpu-port"):
            listeners.open_own(shared, 1, uuid_of(1), process.port)


@pytest.mark.parametrize(
    ("address", "message"),
    [("tcp://0.0.0.0:*", "anyone who can reach"), ("tcp://127.0.0.1:x", "another --bind")],
)
def test_a_supervisor_refuses_the_addresses_that_a_server_refuses(address, message):
    with pytest.raises(ServerError, match=message):
        Listeners(ServerOptions(bind=(address,))).open_shared()


def test_the_pauses_between_restarts_grow_until_they_are_reset():
    backoff = Backoff()
    assert [backoff.next_pause() for _ in range(7)] == [0, 1, 3, 7, 15, 30, 30]
    backoff.reset()
    assert backoff.next_pause() == 0
