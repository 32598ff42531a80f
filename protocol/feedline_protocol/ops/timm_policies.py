"""The augmentation policies that timm's `auto_augment` strings name.

The tables are the published values of AutoAugment and RandAugment, as timm has them. A random index
selects from each, so reordering a table would change the results for a given seed.
"""

import functools
import math
import re
from dataclasses import dataclass
from typing import NamedTuple

TOP_MAGNITUDE = 10

# Each sub-policy is one or two of "operation probability magnitude".
_V0 = """
Equalize .8 1, ShearY .8 4;        Color .4 9, Equalize .6 3;       Color .4 1, Rotate .6 8;
Solarize .8 3, Equalize .4 7;      Solarize .4 2, Solarize .6 2;    Color .2 0, Equalize .8 8;
Equalize .4 8, SolarizeAdd .8 3;   ShearX .2 9, Rotate .6 8;        Color .6 1, Equalize 1 2;
Invert .4 9, Rotate .6 0;          Equalize 1 9, ShearY .6 3;       Color .4 7, Equalize .6 0;
Posterize .4 6, AutoContrast .4 7; Solarize .6 8, Color .6 9;       Solarize .2 4, Rotate .8 9;
Rotate 1 7, TranslateYRel .8 9;    ShearX 0 0, Solarize .8 4;       ShearY .8 0, Color .6 4;
Color 1 0, Rotate .6 2;            Equalize .8 4, Equalize 0 8;     Equalize 1 4, AutoContrast .6 2;
ShearY .4 7, SolarizeAdd .6 7;     Posterize .8 2, Solarize .6 10;  Solarize .6 8, Equalize .6 1;
Color .8 6, Rotate .4 5
"""
_ORIGINAL = """
Posterize .4 8, Rotate .6 9;      Solarize .6 5, AutoContrast .6 5; Equalize .8 8, Equalize .6 3;
Posterize .6 7, Posterize .6 6;   Equalize .4 7, Solarize .2 4;     Equalize .4 4, Rotate .8 8;
Solarize .6 3, Equalize .6 7;     Posterize .8 5, Equalize 1 2;     Rotate .2 3, Solarize .6 8;
Equalize .6 8, Posterize .4 6;    Rotate .8 8, Color .4 0;          Rotate .4 9, Equalize .6 2;
Equalize 0 7, Equalize .8 8;      Invert .6 4, Equalize 1 8;        Color .6 4, Contrast 1 8;
Rotate .8 8, Color 1 2;           Color .8 8, Solarize .8 7;        Sharpness .4 7, Invert .6 8;
ShearX .6 5, Equalize 1 9;        Color .4 0, Equalize .6 3;        Equalize .4 7, Solarize .2 4;
Solarize .6 5, AutoContrast .6 5; Invert .6 4, Equalize 1 8;        Color .6 4, Contrast 1 8;
Equalize .8 8, Equalize .6 3
"""
_AUTO_AUGMENT = {
    "v0": _V0,
    "v0r": _V0.replace("Posterize", "PosterizeIncreasing"),
    "original": _ORIGINAL.replace("Posterize", "PosterizeOriginal"),
    "originalr": _ORIGINAL.replace("Posterize", "PosterizeIncreasing"),
    "3a": "Solarize 1 5; Desaturate 1 10; GaussianBlurRand 1 10",
}

# RandAugment's operations, by the string's section "t". "+" becomes "Increasing" or is dropped.
# A number after a name is its weight.
_RAND_AUGMENT = {
    "": """AutoContrast, Equalize, Invert, Rotate, Posterize+, Solarize+, SolarizeAdd, Color+,
        Contrast+, Brightness+, Sharpness+, ShearX, ShearY, TranslateXRel, TranslateYRel""",
    "3a": "Solarize+, Desaturate, GaussianBlur",
    "3aw": """Solarize+ 6, Desaturate 6, GaussianBlur 6, Rotate 3, ShearX 2, ShearY 2, Posterize+ 1,
        AutoContrast 1, Color+ 1, Sharpness+ 1, Contrast+ 1, Brightness+ 1, Equalize 1, Invert 1""",
    "weights": """Rotate 60, ShearX 40, ShearY 40, TranslateXRel 20, TranslateYRel 20, Color+ 5,
        Sharpness+ 5, AutoContrast 5, Solarize+ 1, SolarizeAdd 1, Contrast+ 1, Brightness+ 1,
        Equalize 1, Posterize+ 1, Invert 1""",
}
_UPPER_LIMITS = {"m": 100, "mmax": 100, "mstd": math.inf, "n": 16, "p": 1, "inc": 1}


class Operation(NamedTuple):
    name: str
    probability: float
    magnitude: float


@dataclass(frozen=True)
class Policy:
    """Each image gets `picks` random sub-policies, one after another."""

    sub_policies: tuple[tuple[Operation, ...], ...]
    picks: int = 1
    weights: tuple[float, ...] | None = None
    """With weights, no image gets a sub-policy twice."""
    magnitude_std: float = 0.0
    """Infinity means a uniform magnitude, from 0 to the operation's."""
    max_magnitude: float = TOP_MAGNITUDE


@functools.lru_cache
def parse_policy(text: str) -> Policy:
    """Raises ValueError, whose message is the rule that the text breaks."""
    name, *sections = text.split("-")
    if name == "rand":
        return _rand_augment(sections)
    if name not in _AUTO_AUGMENT:
        raise ValueError(f"must start with one of rand, {', '.join(_AUTO_AUGMENT)}")
    sub_policies = tuple(
        tuple(Operation(each, float(p), float(m)) for each, p, m in _rows(sub_policy))
        for sub_policy in _AUTO_AUGMENT[name].split(";")
    )
    return Policy(sub_policies, magnitude_std=_numbers(sections, ["mstd"]).get("mstd", 0))


def _rand_augment(sections: list[str]) -> Policy:
    table = next((section[1:] for section in sections if section.startswith("t")), "")
    if table not in _RAND_AUGMENT:
        raise ValueError("must choose its operations with t3a, t3aw or tweights")
    given = _numbers([each for each in sections if each != f"t{table}"], list(_UPPER_LIMITS))
    rows = _rows(_RAND_AUGMENT[table].replace("+", "Increasing" * bool(table or given.get("inc"))))
    probability, magnitude = given.get("p", 0.5), given.get("m", TOP_MAGNITUDE)
    weights = tuple(float(row[1]) for row in rows if row[1:]) or None
    picks, std = int(given.get("n", 2)), given.get("mstd", 0)
    if weights and picks > len(weights):
        raise ValueError(f"must have an n of at most {len(weights)} with t{table}")
    return Policy(
        tuple((Operation(row[0], probability, magnitude),) for row in rows),
        picks,
        weights,
        magnitude_std=math.inf if std > 100 else std,
        max_magnitude=given.get("mmax") or TOP_MAGNITUDE,
    )


def _rows(table: str) -> list[list[str]]:
    return [row.split() for row in table.split(",")]


def _numbers(sections: list[str], keys: list[str]) -> dict[str, float]:
    """The values of sections such as "m9" and "mstd0.5"."""
    numbers = {}
    for section in sections:
        found = re.fullmatch(r"([a-z]+)(\d+(?:\.\d*)?)", section)
        if not found or found[1] not in keys:
            raise ValueError(f"may have a number after {', '.join(keys)}, and not {section!r}")
        key, value = found[1], float(found[2])
        if key in numbers:
            raise ValueError(f"must not give {key} twice")
        if value > _UPPER_LIMITS[key]:
            raise ValueError(f"must have at most {_UPPER_LIMITS[key]} after {key}")
        if key in ("n", "inc") and not value.is_integer():
            raise ValueError(f"must have a whole number after {key}")
        numbers[key] = value
    return numbers
