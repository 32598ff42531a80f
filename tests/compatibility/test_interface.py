"""A program written against a release still runs: its names, flags and variables are all there."""

import importlib.util
import os
import subprocess

import pytest

from compatibility import interface
from compatibility.interface import incompatibilities
from compatibility.recipes import RECIPES
from compatibility.releases import RELEASES, read_json
from compatibility.reports import describe_reports
from feedline import Loader
from support.batches import ids_of
from support.servers import FEEDLINE

MODULES = [
    pytest.param(
        module,
        names,
        id=f"{folder.name}-{module}",
        marks=[pytest.mark.slow] * (module in interface.ADAPTERS),
    )
    for folder in RELEASES
    for module, names in read_json(folder / "modules.json").items()
]
# Changes that look compatible need a reason too. Messages and the digests in states leave out a
# value that equals its default, so a new default must be a value that the release refused.
HARMLESS_CHANGES = {
    "/Recipe/parameters/fields/required is gone",  # The default is no fields.
    "/Split/parameters/test_rate/required is gone",  # The default is None.
    "/Sampling/members/weights/accepts lacks 'balanced'",  # It takes any text, and this as before.
}
TEXT_OPTIONS = {"--root", "--bind", "--keys", "--device", "--cache-dir", "--socket-dir", "--config"}


@pytest.mark.parametrize(("module", "released"), MODULES)
def test_names_and_signatures_stay(module, released):
    framework = interface.ADAPTERS.get(module)
    if framework and not importlib.util.find_spec(framework):
        pytest.skip(f"{framework} is not installed")
    found = incompatibilities(released, interface.describe_module(module, list(released)))
    assert set(found) - HARMLESS_CHANGES == set()


def test_commands_flags_and_defaults_stay(release):
    released = read_json(release / "commands.json")
    assert incompatibilities(released, interface.describe_commands()) == []


@pytest.mark.slow
def test_json_keys_and_metrics_stay(release):
    assert incompatibilities(read_json(release / "reports.json"), describe_reports(release)) == []


def test_each_typed_server_option_is_read_from_its_variable(release, monkeypatch, capsys):
    flags = read_json(release / "commands.json")["commands"]["serve"]["parameters"]
    # If a variable were ignored, this address would still keep a server from starting.
    monkeypatch.setattr("sys.argv", ["feedline", "serve", "--bind", "nowhere"])
    for flag in sorted(flags.keys() - TEXT_OPTIONS - {"--no-insecure"}):
        variable = "FEEDLINE_" + flag.removeprefix("--").replace("-", "_").upper()
        with monkeypatch.context() as patch:
            patch.setenv(variable, "?")
            with pytest.raises(SystemExit):
                interface.main_function()()
        assert variable in capsys.readouterr().err


def test_a_server_and_a_client_are_set_up_by_variables_alone(
    release, tmp_path_factory, monkeypatch
):
    folder = tmp_path_factory.mktemp("run")
    (folder / "sockets").mkdir()
    recipe = RECIPES["detection"].to_toml()
    (folder / "recipe.toml").write_text(recipe)
    (folder / "server.toml").write_text('device = "none"\nrecipes.boxes.file = "recipe.toml"')
    variables = {
        "FEEDLINE_ROOT": str(release),
        "FEEDLINE_BIND": f"ipc://{folder}/server",
        "FEEDLINE_KEYS": str(release / "keys"),
        "FEEDLINE_DEVICE": "cpu",
        "FEEDLINE_CACHE_DIR": str(folder / "cache"),
        "FEEDLINE_SOCKET_DIR": str(folder / "sockets"),
        "FEEDLINE_CONFIG": str(folder / "server.toml"),
    }
    monkeypatch.setenv("FEEDLINE_SERVER", variables["FEEDLINE_BIND"])
    monkeypatch.setenv("FEEDLINE_KEY", str(release / "keys" / "client.key"))
    command = [*FEEDLINE, "serve"]
    with subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout.readline().decode().split()[-1:] == [variables["FEEDLINE_BIND"]]
            with Loader("boxes") as loader:
                assert sorted(ids_of(loader)) == list(range(12))
            assert any((folder / "cache").iterdir())
            assert any((folder / "sockets").iterdir())
        finally:
            server.terminate()


@pytest.mark.parametrize(
    ("signature", "is_compatible"),
    [
        ("a, b=1, *, c=2", True),
        ("a, b=1, d=0, *, e=0, c=2", True),
        ("a=0, b=1, *, c=2", False),
        ("a, b, *, c=2", False),
        ("a, b=1", False),
        ("a, /, b=1, *, c=2", False),
        ("a, b=0, *, c=2", False),
        ("a, *, b=1, c=2", False),
        ("a, d=0, b=1, *, c=2", False),
        ("a, b=1, *, c=2, d", False),
    ],
)
def test_the_comparison_allows_only_new_optional_parameters(signature, is_compatible, monkeypatch):
    def described(parameters):
        monkeypatch.setattr("feedline.named_recipe", eval(f"lambda {parameters}: None"))
        return interface.describe_module("feedline", ["named_recipe"])

    found = incompatibilities(described("a, b=1, *, c=2"), described(signature))
    assert (found == []) == is_compatible
