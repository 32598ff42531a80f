import shutil
import subprocess

import pytest

from feedline_server.cli.config import VARIABLES, read_settings
from feedline_server.net.endpoint import is_loopback

from .replay import DOCKER, compose_config, needs_compose, services

KEYED = {"DATA": "/photos", "KEYS": "/secrets", "RUN_AS": "1000:1000"}


def options_of(service):
    assert service["environment"].keys() <= VARIABLES.keys()
    return read_settings({}, service["environment"]).options


def mounts_of(service):
    return {each["target"]: each for each in service["volumes"]}


@needs_compose
def test_by_default_the_data_is_read_only_and_nothing_is_open_beyond_the_host():
    found = services(DATA="/my photos", FEEDLINE_CACHE="1GB")
    server = found.pop("server")
    options, mounts = options_of(server), mounts_of(server)
    assert (mounts["/data"]["source"], mounts["/data"]["read_only"]) == ("/my photos", True)
    assert mounts["/var/cache/feedline"]["type"] == "volume"
    assert (options.device, options.cache, options.insecure) == ("cpu", 1 << 30, False)
    assert all(each.startswith("ipc:///") or is_loopback(each[6:]) for each in options.bind)
    assert options.drain_timeout + 1 < int(server["stop_grace_period"].removesuffix("s"))
    assert {name: each["profiles"] for name, each in found.items()} == {
        "bench": ["bench"],
        "trainer": ["train"],
    }
    for client in found.values():
        assert client["environment"]["FEEDLINE_SERVER"] in options.bind
        assert mounts_of(client)[options.socket_dir]["source"] == "sockets"
    assert mounts[options.socket_dir]["source"] == "sockets"


@needs_compose
def test_the_gpu_file_and_the_keys_file_go_together():
    found = services("compose.gpu.yaml", "compose.keys.yaml", **KEYED, GPU="2")
    options = options_of(found["server"])
    assert (options.device, options.bind[1]) == ("gpu", "tcp://0.0.0.0:5600")
    assert mounts_of(found["server"])[options.keys]["source"] == "/secrets"
    (device,) = found["server"]["deploy"]["resources"]["reservations"]["devices"]
    assert (device["driver"], device["device_ids"]) == ("nvidia", ["2"])
    assert {"gpu", "compute", "video"} <= set(device["capabilities"])
    for client in (found["bench"], found["trainer"]):
        assert mounts_of(client).keys() == {"/run/feedline", client["environment"]["FEEDLINE_KEY"]}


@needs_compose
@pytest.mark.parametrize("missing", KEYED)
def test_a_missing_variable_is_asked_for(missing):
    result = compose_config("compose.keys.yaml", **{**KEYED, missing: ""})
    assert result.returncode != 0
    assert f"Set {missing} to" in result.stderr


@pytest.mark.skipif(not shutil.which("hadolint"), reason="hadolint is not installed")
def test_the_dockerfile_passes_its_linter():
    result = subprocess.run(["hadolint", DOCKER / "Dockerfile"], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "")
