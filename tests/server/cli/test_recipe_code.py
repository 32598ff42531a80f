"""A recipe file runs only the code that the command's user allows."""

import pytest

from feedline import AccessError, Field, Recipe, ops, sources

MARKED = """
from pathlib import Path

Path(__file__).with_name("marker").touch()

def double(label):
    return 2 * label
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    (tmp_path / "marked.py").write_text(MARKED)
    monkeypatch.syspath_prepend(tmp_path)

    def write(source, *steps):
        path = tmp_path / "recipe.toml"
        path.write_text(Recipe(source, [Field("label", steps)], 24).to_toml())
        return path

    return write


@pytest.mark.parametrize("flags", [[], ["--allow-code", "other"]])
def test_code_that_is_not_allowed_is_refused(feedline, write, photos, tmp_path, flags):
    in_mix = sources.Mix([photos, sources.Dataset("marked:double")])
    for parts in ((photos, ops.Call("marked:double")), (in_mix,)):
        assert "add --allow-code marked" in feedline("peek", write(*parts), *flags, status=2)
        with pytest.raises(AccessError, match="add --allow-code marked"):
            feedline("bench", "--recipe", write(*parts), *flags)
    assert not (tmp_path / "marker").exists()


def test_allowed_code_runs(feedline, write, photos):
    path = write(photos, ops.Call("marked:double"))
    report = feedline("peek", path, "--allow-code", "marked", "--json")
    assert report["fields"][0]["max"] == 4


def test_check_and_pack_run_no_code(feedline, write, photos, tmp_path):
    feedline("check", write(photos, ops.Call("marked:double")))
    path = write(sources.Dataset("marked:double"))
    assert "runs no Python code" in feedline("check", path, status=2)
    assert "runs no Python code" in feedline("pack", path, tmp_path / "out", status=2)
    assert not (tmp_path / "marker").exists()
