import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from feedline import FeedlineWarning, Loader, ServerError, presets
from support.batches import fingerprints
from support.images import encoded, picture
from support.servers import eventually


def private_servers(parent):
    return [
        child
        for child in psutil.Process(parent).children()
        if is_running(child) and "feedline_server.private" in " ".join(child.cmdline())
    ]


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_loaders_share_one_server_that_is_restarted_and_ends_with_the_last_loader(
    photos, monkeypatch
):
    others = private_servers(None)
    monkeypatch.chdir(photos.parent)
    recipe = presets.imagenet_train(photos.name, batch_size=2, size=32)
    options = {"threads": 1, "device": "cpu"}
    first, second = Loader(recipe, server_options=options), Loader(recipe)
    expected = fingerprints(first)
    batches = iter(second)
    head = next(batches)
    (server,) = set(private_servers(None)) - set(others)
    (address,) = first.stats()["batches_by_server"]
    folder = Path(address.removeprefix("ipc://")).parent
    assert folder.stat().st_mode & 0o777 == 0o700

    first.close()
    server.kill()
    with pytest.warns(FeedlineWarning, match="started again"):
        assert fingerprints([head, *batches]) == expected
    second.close()
    assert private_servers(None) == others
    assert not folder.exists()


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_the_server_never_outlives_its_client(photos, tmp_path, ending):
    (tmp_path / "queue.py").write_text("raise SystemExit('the trainer has its own queue.py')")
    program = f"""
import os, feedline
os.chdir({str(tmp_path)!r})
loader = feedline.Loader(feedline.presets.imagenet_eval({str(photos)!r}, batch_size=2))
batches = iter(loader)
next(batches)
print(*loader.stats()["batches_by_server"], flush=True)
input()
"""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", program], text=True, **pipes) as client:
        folder = Path(client.stdout.readline().strip().removeprefix("ipc://")).parent
        (server,) = private_servers(client.pid)
        if ending == "kill":
            client.kill()
        assert client.communicate("\n")[1] == ""
    eventually(lambda: not is_running(server) and not folder.exists())


@pytest.mark.slow
def test_a_decoders_warning_reaches_the_terminal_once(tmp_path, capfd):
    for index in range(8):
        # A baseline JPEG with this damage would be a bad sample, and never reach the decoder.
        jpeg = encoded(picture(index), progressive=True)
        (tmp_path / f"{index}.jpg").write_bytes(jpeg[:-50] + b"\xff\xd9")
    recipe = presets.imagenet_eval(tmp_path, batch_size=4)
    with Loader(recipe, repeat=3, server_options={"threads": 2, "device": "cpu"}) as loader:
        assert len(list(loader)) == 6
    (line,) = capfd.readouterr().err.splitlines()
    assert line.startswith("Corrupt JPEG data")
    assert "feedline check" in line


def test_the_output_of_a_server_that_cannot_start_is_shown(photos, monkeypatch, capfd):
    monkeypatch.setenv("PYTHONHASHSEED", "not a number")
    loader = Loader(presets.imagenet_eval(photos, batch_size=2), server_options={"threads": 3})
    with pytest.raises(ServerError, match="See its output above"):
        len(loader)
    assert "PYTHONHASHSEED" in capfd.readouterr().err


def test_a_wrong_server_option_is_named(photos):
    loader = Loader(presets.imagenet_eval(photos, batch_size=2), server_options={"thread": 2})
    with pytest.raises(ServerError, match=r"unknown field `thread`.*threads"):
        len(loader)
