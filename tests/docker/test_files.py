"""The Compose files and the Dockerfile, with no engine. `.ci/containers` runs them on one."""

import json
import os
import re
import shutil
import subprocess

import pytest
from msgspec import toml

from feedline_server.cli.config import VARIABLES, read_settings
from feedline_server.net.endpoint import is_loopback
from support.shared import REPOSITORY

DOCKER = REPOSITORY / "docker"
MANUAL = (REPOSITORY / "docs" / "deployment.md").read_text()
KEYED = {"DATA": "/photos", "KEYS": "/secrets", "RUN_AS": "1000:1000"}


def find_compose():
    for command in (["docker-compose"], ["docker", "compose"]):
        if shutil.which(command[0]):
            usage = subprocess.run([*command, "config", "--help"], capture_output=True, text=True)
            # Compose 1 has no --format.
            if "--format" in usage.stdout and "--profiles" in usage.stdout:
                return " ".join(command)
    return None


COMPOSE = find_compose()
needs_compose = pytest.mark.skipif(COMPOSE is None, reason="Docker Compose is not installed")


@pytest.fixture(autouse=True)
def in_a_copy_of_the_files(tmp_path, monkeypatch):
    """The checkout may have an override file or a .env of its owner's."""
    for name in ("compose.yaml", "compose.gpu.yaml", "compose.keys.yaml"):
        shutil.copy(DOCKER / name, tmp_path)
    monkeypatch.chdir(tmp_path)


def compose_config(*commands, **variables):
    return subprocess.run(
        "\n".join([*commands, f"{COMPOSE} --profile='*' config --format=json"]),
        shell=True,
        env={"PATH": os.environ["PATH"], "HOME": os.path.expanduser("~"), **variables},
        capture_output=True,
        text=True,
    )


def services(*commands, **variables):
    result = compose_config(*commands, **variables)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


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
    files = "compose.yaml:compose.gpu.yaml:compose.keys.yaml"
    found = services(COMPOSE_FILE=files, **KEYED, GPU="2")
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
    result = compose_config(COMPOSE_FILE="compose.yaml:compose.keys.yaml", **{**KEYED, missing: ""})
    assert result.returncode != 0
    assert f"Set {missing} to" in result.stderr


@needs_compose
@pytest.mark.parametrize(("name", "variable"), [("gpu", "DEVICE"), ("keys", "KEYS")])
def test_the_manuals_commands_apply_an_override_file_with_each_other_file(name, variable, tmp_path):
    (tmp_path / "compose.override.yaml").write_text(re.search(r"(?s)```yaml(.*?)```", MANUAL)[1])
    exports = [re.search(rf"export .*:compose\.{n}\.yaml.*", MANUAL)[0] for n in (name, "override")]
    server = services(*exports, **KEYED)["server"]
    assert int(server["mem_limit"]) == 8 << 30
    assert server["environment"][f"FEEDLINE_{variable}"] in ("gpu", "/keys")


def test_the_script_for_a_real_engine_has_the_manuals_commands():
    script = (REPOSITORY / ".ci" / "containers").read_text()
    commands = re.findall(r"(?m)^(?:docker compose|export COMPOSE_FILE)[^#\n]*", MANUAL)
    assert len(commands) > 5
    assert [each for each in commands if "gpu" not in each and each.strip() not in script] == []


def test_the_build_gets_every_module():
    """The tests run on an editable install, which also finds modules that a wheel would lack."""
    project = toml.decode((REPOSITORY / "pyproject.toml").read_text())
    folders = project["tool"]["setuptools"]["packages"]["find"]["where"]
    copies = re.findall(r"(?m)^COPY (?!--from)(.*) \S+$", (DOCKER / "Dockerfile").read_text())
    copied = set(" ".join(copies).split())
    assert copied == set(re.findall(r"(?m)^!(.*)", (REPOSITORY / ".dockerignore").read_text()))
    assert copied >= set(folders)
    assert all((REPOSITORY / name).exists() for name in copied)
    packages = {file.parent for name in folders for file in (REPOSITORY / name).rglob("*.py")}
    assert [each for each in packages if not (each / "__init__.py").exists()] == []


@pytest.mark.skipif(not shutil.which("hadolint"), reason="hadolint is not installed")
def test_the_dockerfile_passes_its_linter():
    result = subprocess.run(["hadolint", DOCKER / "Dockerfile"], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "")
