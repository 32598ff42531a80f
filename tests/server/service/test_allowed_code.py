"""A shared server runs only the code that its operator has named.

The module `other` is not allowed. Whatever runs its code leaves a marker file.
"""

import hashlib
import signal

import numpy as np
import pytest

from feedline import AccessError, Field, RecipeError, ServerError, ops
from feedline_protocol import framing, messages
from feedline_server.options import ServerOptions
from support.batches import labels_only
from support.records import epoch_of
from support.servers import Server, eventually, is_running
from support.shared import REPOSITORY
from support.wire import Peer

MARK = """
from pathlib import Path

def mark(*_):
    Path(__file__).with_name("marker").touch()
    return 0
"""
ALLOWED = """
import functools
import operator

import other
from other import mark, Marker, instance
from other import mark as renamed
from starred import *

alias = other.mark
class_alias = other.Marker
instance_alias = other.instance
module_alias = other
triple = functools.partial(operator.mul, 3)

def double(label):
    return 2 * label

@functools.cache
def decorated(label):
    return 4 * label

def _private(label):
    instance_alias = object()
    return mark()

def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    mark()
    return mark

class Holder:
    method = staticmethod(mark)
"""
MODULES = {
    "team/__init__.py": "def in_package(label): return label",
    "team/data.py": ALLOWED,
    "team/sibling.py": MARK + "mark()",
    "team_data.py": MARK + "mark()",
    "other.py": MARK + "class Marker:\n    __init__ = __call__ = mark\n"
    "instance = object.__new__(Marker)",
    "starred.py": MARK.replace("def mark", "def from_star"),
    "unnamed.py": MARK + "mark()",
}


@pytest.fixture(scope="module")
def modules(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modules")
    (folder / "team").mkdir()
    for name, text in MODULES.items():
        (folder / name).write_text(text)
    return folder


@pytest.fixture(scope="module")
def guarded(modules):
    config = modules / "server.toml"
    config.write_text('allow_code = ["team.data", "absent"]')
    with Server("/", "--config", config, prefix=("env", f"PYTHONPATH={modules}")) as running:
        yield running.address


@pytest.fixture(autouse=True)
def nothing_unnamed_runs(modules):
    yield
    markers = list(modules.rglob("marker"))
    for marker in markers:
        marker.unlink()
    assert not markers


def calling(photos, function):
    return labels_only(photos, 3, batch_size=3).replace(
        fields=[Field("label", [ops.Call(function)])]
    )


def refusal(address, photos, function, base=None, **changes):
    """Sends the function as it stands, without the client's own checks."""
    recipe = calling(photos, "team.data:double").to_dict()
    recipe["fields"][0]["ops"][0]["function"] = function
    with Peer(address) as peer:
        reply = peer.open(recipe | changes, base)
    assert isinstance(reply, messages.Failure)
    return reply


@pytest.mark.parametrize(("name", "factor"), [("double", 2), ("triple", 3), ("decorated", 4)])
def test_what_an_allowed_module_defines_runs(guarded, photos, name, factor):
    (batch,) = epoch_of(calling(photos, f"team.data:{name}"), guarded)
    assert batch["label"].tolist() == [0, factor, 2 * factor]


def test_by_default_no_module_is_allowed(server, photos):
    with pytest.raises(AccessError, match="--allow-code math"):
        epoch_of(calling(photos, "math:sqrt"), server)


UNNAMED = {
    "another module": "unnamed:mark",
    "a module that the allowed one imports": "other:mark",
    "a built-in": "builtins:abs",
    "the parent package": "team:in_package",
    "a sibling": "team.sibling:mark",
    "a similar name": "team_data:mark",
    "an imported module as a submodule": "team.data.other:mark",
    "the server's script": "__main__:main",
    "Feedline's own module": "feedline_loader.user_code.names:import_own_definition",
    "an imported function": "team.data:mark",
    "an imported class": "team.data:Marker",
    "an imported object": "team.data:instance",
    "an imported module": "team.data:other",
    "a renamed import": "team.data:renamed",
    "a star import": "team.data:from_star",
    "an alias of a function": "team.data:alias",
    "an alias of a class": "team.data:class_alias",
    "an alias of an object": "team.data:instance_alias",
    "an alias of a module": "team.data:module_alias",
    "a private function": "team.data:_private",
    "the module's own attributes": "team.data:__builtins__",
    "the module's __getattr__": "team.data:anything",
}


@pytest.mark.parametrize("name", UNNAMED.values(), ids=UNNAMED)
def test_unnamed_code_is_refused(guarded, photos, name):
    assert refusal(guarded, photos, name).kind == "AccessError"


@pytest.mark.parametrize(
    "name",
    [
        *("team.data:other.mark", "team.data:Holder.method", "team.data:double.__globals__"),
        *("team.data:mark()", "team.data:double:mark", "team.data:double\n", "team.data"),
        *(".other:mark", "../other:mark", "/team/data.py:double", "team.data:"),
    ],
)
def test_a_name_is_one_module_and_one_identifier(guarded, photos, name):
    assert refusal(guarded, photos, name).kind == "RecipeError"


def test_a_module_is_never_taken_from_the_clients_folders(guarded, photos, tmp_path, monkeypatch):
    (tmp_path / "absent.py").write_text(MARK + "mark()")
    assert (
        "No module named 'absent'" in refusal(guarded, photos, "absent:mark", str(tmp_path)).message
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RecipeError, match="No module named 'absent'"):
        epoch_of(calling(photos, "absent:mark"), guarded)
    assert not (tmp_path / "marker").exists()


def test_an_object_is_refused(guarded, photos):
    with pytest.raises(AccessError, match="only a private server takes objects"):
        epoch_of(calling(photos, lambda label: label), guarded)


def test_a_pickle_is_never_loaded(guarded, photos, tmp_path):
    data = b"cunnamed\nmark\n."  # Loading this imports the module `unnamed`.
    digest = hashlib.sha256(data).hexdigest()
    (tmp_path / f"{digest}.pickle").write_bytes(data)
    as_object = {"name": "team.data:double", "digest": digest}
    assert refusal(guarded, photos, as_object, str(tmp_path)).kind == "AccessError"
    for function in (data, as_object | {"data": data}, as_object | {"digest": f"../{digest}"}):
        assert refusal(guarded, photos, function).kind == "RecipeError"
    with Peer(guarded) as peer:
        assert peer.ask([framing.encode(messages.Hello(1))[0], data]).kind == "ProtocolError"


def test_a_call_cannot_hide_in_another_op(guarded, photos):
    hidden = {"op": "random_apply", "ops": [{"op": "call", "function": "unnamed:mark"}], "p": 1}
    fields = [{"name": "image", "ops": [{"op": "decode"}, hidden]}]
    assert refusal(guarded, photos, "team.data:double", fields=fields).kind == "RecipeError"


@pytest.mark.parametrize("module", ["team.*", "team.data:double", "./team.py", "__main__", ""])
def test_only_a_modules_name_can_be_allowed(module):
    with pytest.raises(ServerError, match="allow_code takes a module's name"):
        ServerOptions.from_mapping({"allow_code": [module]})


def test_no_worker_outlives_a_killed_server(photos):
    prefix = "env", f"PYTHONPATH={REPOSITORY / 'tests'}"
    with Server(photos, "--allow-code", "support.user_code", prefix=prefix) as server:
        (batch,) = epoch_of(calling(photos, "support.user_code:lineage"), server.address)
        pids = np.unique(batch["label"]).tolist()
        assert len(pids) >= 3
        assert all(map(is_running, pids))
        server.process.send_signal(signal.SIGKILL)
        eventually(lambda: not any(map(is_running, pids)))
