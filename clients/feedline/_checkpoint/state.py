"""The format of `state_dict()`: the cursor, and an identity that detects a different run."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from feedline._checkpoint.cursor import Cursor
from feedline._checkpoint.digests import digest, released_digests
from feedline_protocol import ops
from feedline_protocol.errors import StateError
from feedline_protocol.messages import Count, DatasetInfo
from feedline_protocol.ops.base import Size
from feedline_protocol.recipe import Field, Recipe
from feedline_protocol.sampling import Sampling
from feedline_protocol.sources import Mix, Split
from feedline_protocol.window import Window, find_window

STATE_VERSION = 1
# To keep a state under 1 KB, the fields beyond these limits share one digest.
MAX_NAMED_FIELDS = 8
MAX_NAME_JSON_LENGTH = 26

_OTHER_CLASSES = "the data set differs in its class names"
_OTHER_MEMBERS = "the data set differs in the values that the split is made from"
_OTHER_WEIGHTS = "the data set differs in the column that holds the weights"
_OTHER_BUCKETS = "the data set differs in its images' aspect ratios, or in which are readable"
# Release 231d092 ignores `RunIdentity.window`. This suffix of `sampling` makes it refuse the state.
_IN_WINDOWS = " in windows"


class RunIdentity(msgspec.Struct, frozen=True, omit_defaults=True):
    """Everything that determines a run's sample order and pixels."""

    samples: int
    listing: str
    """A digest of the samples' names, order and labels."""
    content: str
    """A digest of the files' metadata, such as their sizes or stored checksums."""
    seed: str
    """A string, because some checkpoint formats round 64-bit integers."""
    shuffle: bool
    split: str
    sampler: str
    fields: dict[str, str]
    sampling: str = ""
    classes: str = ""
    """Empty if the data has no class names, or the state is from release 231d092."""
    window: int = 0
    """The shuffle window in effect, whether it is the default or the recipe sets it."""
    runs: str = ""
    """With a window, a digest of the bounds of the shards or row groups."""
    members: str = ""
    """A digest of the samples that a stratified, grouped or stable split has chosen."""
    weights: str = ""
    """A digest of the column that weights the samples."""
    buckets: str = ""
    """A digest of the samples' aspect-ratio buckets, if the batches are made from them."""
    batch_size: int = 0
    """Only with buckets, because no other order depends on it."""

    @classmethod
    def from_recipe(cls, recipe: Recipe, data: DatasetInfo, has_sampler: bool) -> "RunIdentity":
        split, sampling = recipe.source.split, _sampling_parts(recipe)
        window = None if has_sampler else find_window(recipe, data)
        per_sample = data.per_sample
        is_bucketed = recipe.has_bucketed_batches and not has_sampler
        return cls(
            samples=data.source_count,
            listing=data.listing_digest,
            content=data.content_digest,
            seed=str(recipe.seed),
            shuffle=recipe.shuffle,
            split=_describe_split(split) if split else "",
            sampler="a batch_sampler" if has_sampler else "",
            fields={name: digest(group) for name, group in _field_groups(recipe.fields).items()},
            sampling=(digest(sampling) if sampling else "") + (_IN_WINDOWS if window else ""),
            classes=digest(data.classes) if data.classes else "",
            window=window.size if window else 0,
            runs=_runs_digest(window) if window else "",
            members=_bytes_digest([per_sample.members]) if per_sample.members else "",
            weights=_bytes_digest([per_sample.weights]) if per_sample.weights else "",
            buckets=_bytes_digest([per_sample.buckets]) if is_bucketed else "",
            batch_size=(recipe.batch_size or 0) * is_bucketed,
        )

    def differences(self, other: "RunIdentity", here: str, there: str) -> list[str]:
        """Describe each difference. `here` and `there` label the two sides in the text."""
        found = data_differences(self._dataset_info(), other._dataset_info(), here, there)
        if self.classes and other.classes and self.classes != other.classes:
            found.append(_OTHER_CLASSES)
        for name in ("seed", "shuffle", "split", "sampler"):
            mine, theirs = (str(getattr(side, name)) or "none" for side in (self, other))
            if mine != theirs:
                found.append(f"{name} is {theirs} {there} and {mine} {here}")
        if self.window != other.window:
            found.append(f"shuffle_window is {other.window} {there} and {self.window} {here}")
        elif self.runs != other.runs:
            found.append("the shards or row groups that are shuffled in windows differ")
        if self.sampling.removesuffix(_IN_WINDOWS) != other.sampling.removesuffix(_IN_WINDOWS):
            found.append("the recipe differs in its sampling, or its sources' weights or splits")
        # Most other differences change these digests too, and are the better explanation.
        if not found and self.members != other.members:
            found.append(_OTHER_MEMBERS)
        if not found and self.weights != other.weights:
            found.append(_OTHER_WEIGHTS)
        names = sorted(self.fields.keys() | other.fields.keys())
        if changed := [name for name in names if self.fields.get(name) != other.fields.get(name)]:
            found.append(f"the recipe differs in the field(s) {', '.join(changed)}")
        if not found and self.batch_size != other.batch_size:
            found.append(
                f"batch_size is {other.batch_size or None} {there} and {self.batch_size or None} "
                f"{here}, and with AspectBuckets it can change only between epochs"
            )
        if not found and self.buckets != other.buckets:
            found.append(_OTHER_BUCKETS)
        return found

    def with_current_digests(self, recipe: Recipe) -> "RunIdentity":
        """A copy in which release 231d092's digests of `recipe` are replaced by current digests."""

        def current(stored: str, part: object) -> str:
            today = digest(part)
            return today if stored == today or stored in released_digests(part) else stored

        groups = _field_groups(recipe.fields)
        fields = {name: current(stored, groups.get(name)) for name, stored in self.fields.items()}
        sampling = current(self.sampling, _sampling_parts(recipe))
        return msgspec.structs.replace(self, fields=fields, sampling=sampling)

    def _dataset_info(self) -> DatasetInfo:
        return DatasetInfo(self.samples, self.listing, self.content, fields=())


def data_differences(mine: DatasetInfo, theirs: DatasetInfo, here: str, there: str) -> list[str]:
    if (count := mine.source_count) != theirs.source_count:
        return [f"the data set has {theirs.source_count} samples {there} and {count} {here}"]
    if mine.listing_digest != theirs.listing_digest:
        return ["the data set differs in its samples' names, order or labels"]
    if mine.content_digest and mine.content_digest != theirs.content_digest:
        return ["the data set differs in the contents of its files or columns"]
    if mine.classes and theirs.classes and mine.classes != theirs.classes:
        return [_OTHER_CLASSES]
    own, other = mine.per_sample, theirs.per_sample
    if own.members != other.members:
        return [_OTHER_MEMBERS]
    if own.weights and other.weights and own.weights != other.weights:
        return [_OTHER_WEIGHTS]
    if own.buckets and other.buckets and own.buckets != other.buckets:
        return [_OTHER_BUCKETS]
    return []


def _describe_split(split: Split) -> str:
    """States hold this text, so the text of a released split must not change."""
    share = f"fold {split.fold} of {split.folds}" if split.folds else f"test_rate {split.test_rate}"
    options = {"stratify": split.stratify, "group": split.group, "stable": split.stable}
    # A long column name is cut, to keep a state under 1 KB.
    chosen = [f"{name} {value!s:.20}" for name, value in options.items() if value]
    return ", ".join([split.part, share, f"seed {split.seed}", *chosen])


def _sampling_parts(recipe: Recipe) -> list[Any]:
    source = recipe.source
    mixing = [source.weights, *(p.split for p in source.sources)] if isinstance(source, Mix) else []
    sampling = recipe.sampling
    if sampling and sampling.shuffle_window is not None:
        # The identity holds the window in effect, so a recipe may spell out its default.
        sampling = msgspec.structs.replace(sampling, shuffle_window=None)
        sampling = None if sampling == Sampling() else sampling
    return [sampling, mixing] if sampling or mixing else []


def _runs_digest(window: Window) -> str:
    return _bytes_digest(
        bytes([each.reads_whole_runs]) + each.bounds.astype("<i8").tobytes() * each.is_windowed
        for each in window.sources
    )


def _bytes_digest(parts: Iterable[bytes]) -> str:
    return hashlib.blake2b(b"".join(parts), digest_size=4).hexdigest()


def _field_groups(fields: tuple[Field, ...]) -> dict[str, list[Any]]:
    groups: dict[str, list[Any]] = {}
    for field in sorted(fields, key=lambda field: field.name):
        is_short = len(json.dumps(field.name)) <= MAX_NAME_JSON_LENGTH
        name = field.name if is_short and len(groups) < MAX_NAMED_FIELDS else "(others)"
        # Cast and Layout are left out, so that a state can be loaded under another framework.
        kept = [op for op in field.ops if not isinstance(op, ops.Cast | ops.Layout)]
        groups.setdefault(name, []).append([field.name, field.column, field.default, kept])
    return groups


class _Version(msgspec.Struct):
    version: int


class _State(_Version, omit_defaults=True):
    first_epoch: Count
    epoch: Count
    used: Count
    ended: bool
    identity: RunIdentity
    size: Size | None = None
    """The size from the most recent call of `Loader.set_size`."""


def write_state(cursor: Cursor, identity: RunIdentity, size: Size | None) -> dict[str, Any]:
    return dict(json.loads(msgspec.json.encode(_State(STATE_VERSION, *cursor, identity, size))))


def read_state(
    state: Mapping[str, Any], recipe: Recipe, identity: RunIdentity, strict: bool, epoch_size: int
) -> tuple[Cursor, Size | None, RunIdentity]:
    """The cursor, the image size, and the identity that the run's later states are to hold."""
    try:
        version = msgspec.convert(state, _Version).version
        if version != STATE_VERSION:
            raise StateError(
                f"This loader state has format version {version}, and this Feedline reads "
                f"version {STATE_VERSION}. Upgrade Feedline."
            )
        saved = msgspec.convert(state, _State)
    except msgspec.ValidationError as error:
        raise StateError(f"This is not what a loader's state_dict() returned: {error}.") from None
    if saved.ended or not saved.used:
        saved.identity = msgspec.structs.replace(saved.identity, batch_size=identity.batch_size)
    stored = saved.identity.with_current_digests(recipe) if strict else identity
    if differences := identity.differences(stored, "now", "in the state"):
        raise StateError(
            f"The saved state is from a different run: {'; '.join(differences)}. Undo the change, "
            "or pass strict=False to resume from the same cursor, which may miss or repeat samples."
        )
    ended = saved.ended or (not identity.sampler and saved.used >= epoch_size)
    cursor = Cursor(saved.first_epoch, saved.epoch, saved.used, ended)
    # Later states keep the saved digests, so that the Feedline release that wrote this state can
    # load them too.
    return cursor, saved.size, saved.identity if strict else identity
