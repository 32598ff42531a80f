import subprocess

import pytest

from feedline_loader.sources.shards import braces
from feedline_loader.sources.shards.braces import expand_braces, has_braces
from feedline_protocol.errors import SourceError


@pytest.mark.parametrize(
    "pattern",
    [
        "train-{000..011}.tar",
        "{8..11}",
        "{0..010}",
        "{3..1}",
        "{00..10..5}",
        "{train,val}/{0..1}.tar",
        "a{,b}",
        "{a,b{1..2}}",
        "{name}-{}-{1..2}",
        "{1..2",
    ],
)
def test_a_pattern_names_what_bash_makes_of_it(pattern):
    expected = subprocess.check_output(["bash", "-c", f"echo {pattern}"], text=True).split()
    assert expand_braces(pattern) == expected
    assert has_braces(pattern) == (expected != [pattern])


def test_a_pattern_with_too_many_paths_is_refused(monkeypatch):
    monkeypatch.setattr(braces, "_MAX_PATHS", 1000)
    with pytest.raises(SourceError, match="more than 1,000 files"):
        expand_braces("{0..999999999999}")
