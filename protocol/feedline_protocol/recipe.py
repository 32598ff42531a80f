"""Recipes: immutable descriptions of a data set and of how its samples are processed."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec

from feedline_protocol.attachments import attachments
from feedline_protocol.errors import MissingExtraError, RecipeError
from feedline_protocol.nested import WHOLE_SAMPLE
from feedline_protocol.ops import AspectBuckets, Call, Cast, Decode, Normalize, Op, Pad, RawPixels
from feedline_protocol.ops.base import BaseOp, Form
from feedline_protocol.sampling import Sampling
from feedline_protocol.sources import Dataset, Mix, Source, paths_to_sources
from feedline_protocol.spec import (
    Name,
    NonNegative,
    Positive,
    Probability,
    Seed,
    Spec,
    bools_to_ints,
)

RECIPE_VERSION = 1

_PARSE_ERRORS = (msgspec.DecodeError, UnicodeError, RecursionError)

LastBatch = Literal["drop", "partial", "pad", "wrap"]
OnError = Literal["replace", "skip", "raise"]


class Field(Spec, frozen=True):
    """One named output of a recipe: a source column with `ops` applied to it in order.

    `column` defaults to `name`. `default` is the value for a record that lacks the column, with
    `()` for no values. An `optional` field is left out if the whole source lacks the column.
    """

    _converters: ClassVar = {"default": bools_to_ints}

    name: Name
    ops: tuple[Op, ...] = ()
    column: Name | None = None
    default: int | float | str | tuple[int | float, ...] | None = None
    optional: bool = False

    def check(self) -> None:
        form = Form.STORED
        for index, op in enumerate(self.ops):
            if form not in op.takes:
                raise RecipeError(
                    f"Field {self.name!r}: ops[{index}], {type(op).__name__}, takes "
                    f"{' or '.join(taken.value for taken in op.takes)}, but gets {form.value}. "
                    "Reorder the ops."
                )
            form = op.form_after(form)
        self._check_normalize()

    def _check_normalize(self) -> None:
        if not self.ops or not isinstance(first := self.ops[0], Decode | RawPixels):
            return
        channels, normalized = first.channels, False
        for op in self.ops:
            if isinstance(op, Call):
                return  # The function decides the channels, so the server checks the rest.
            if isinstance(op, Normalize):
                normalized = True
                for parameter in ("mean", "std"):
                    value = getattr(op, parameter)
                    if isinstance(value, tuple) and len(value) not in (1, channels):
                        op.refuse(parameter, f"must have 1 value or {channels}, one per channel")
            elif isinstance(op, Cast) and normalized and not op.dtype.startswith("float"):
                op.refuse("dtype", "must be a float type after Normalize")

    def source_column(self) -> str | None:
        """The column that this field reads, or None if its first op produces the value."""
        if self.ops and not self.ops[0].reads_field_column:
            return None
        return self.column or self.name

    def has(self, *kinds: type[BaseOp]) -> bool:
        """Whether any of the field's ops is an instance of one of `kinds`."""
        return any(isinstance(op, kinds) for op in self.ops)


class Recipe(Spec, frozen=True):
    """What to load and how: a source, the fields to compute from it, and how to batch them.

    source: An object from `feedline.sources`, or a path, which means `sources.Auto(path)`.
    fields: May be left out for a `sources.Dataset`, whose samples then arrive as they are.
    batch_size: Samples per step on each rank. With None, samples arrive one at a time.
    shuffle, seed: Whether to reshuffle in each epoch, and the seed for shuffling and random ops.
    last_batch: What to do with a short last batch: "drop" it, keep it ("partial"), "pad" it, or
    fill it from the next epoch when one loop runs several epochs ("wrap").
    on_error: "raise" on a bad sample, "skip" it, or "replace" it with a substitute.
    error_budget: Bad samples allowed per rank and epoch, as a count (int) or a share (float). By
    default 10 or 1%, whichever is more.
    sampling: Weights, a subset or repeats. By default an epoch has every sample once.
    """

    _converters: ClassVar = {"source": paths_to_sources}
    _rules: ClassVar = {
        "source": "must be a path or an object from feedline.sources, such as Items(paths, labels)",
        "fields": 'must be a list such as [Field("image", [ops.Decode()]), Field("label")]',
    }

    source: Source
    fields: tuple[Field, ...] = ()
    batch_size: Positive | None = None
    shuffle: bool = False
    seed: Seed = 0
    last_batch: LastBatch = "partial"
    on_error: OnError = "raise"
    error_budget: NonNegative | Probability | None = None
    sampling: Sampling | None = None

    @property
    def has_source_weights(self) -> bool:
        """Whether the source is a Mix with weights."""
        return isinstance(self.source, Mix) and self.source.weights is not None

    @property
    def is_weighted(self) -> bool:
        """Whether the order uses weights, from `sampling` or from a Mix."""
        return self.has_source_weights or bool(self.sampling and self.sampling.weights)

    @property
    def has_bucketed_batches(self) -> bool:
        """Whether each batch is made from the samples of one aspect-ratio bucket."""
        return bool(self.batch_size) and any(field.has(AspectBuckets) for field in self.fields)

    @property
    def gives_whole_samples(self) -> bool:
        """Whether the only field is the sample that a `sources.Dataset` returns."""
        are_datasets = all(isinstance(part, Dataset) for part in self._parts)
        return are_datasets and self.fields in ((), (Field(WHOLE_SAMPLE),))

    @property
    def _parts(self) -> tuple[Source, ...]:
        return self.source.sources if isinstance(self.source, Mix) else (self.source,)

    def check(self) -> None:
        if self.gives_whole_samples:
            if any(each.keep_classes for each in (self.source, *self._parts)):
                raise RecipeError(
                    "keep_classes renumbers the column 'label', but a recipe with no fields gives "
                    "the samples as they are, with their old labels. Give the recipe fields, such "
                    'as [Field("image"), Field("label")].'
                )
            msgspec.structs.force_setattr(self, "fields", (Field(WHOLE_SAMPLE),))
        if self.has_bucketed_batches:
            self._check_buckets()
        if self.is_weighted and not self.shuffle:
            self.refuse("shuffle", "must be True when samples or sources have weights")
        if self.sampling and self.sampling.shuffle_window and not self.shuffle:
            self.refuse("shuffle", "must be True when there is a shuffle_window")
        if not self.fields:
            self.refuse("fields", "must hold at least one Field")
        earlier: dict[str, Field] = {}
        for field in self.fields:
            if field.name in earlier:
                raise RecipeError(f"Recipe: two fields are named {field.name!r}. Rename one.")
            for name, kinds in filter(None, (op.field_needed() for op in field.ops)):
                if name not in earlier or not earlier[name].has(*kinds):
                    op_names = " or ".join(kind.__name__ for kind in kinds)
                    raise RecipeError(
                        f"Field {field.name!r} needs a field {name!r} with {op_names} before it, "
                        f"but the earlier fields are {list(earlier)}."
                    )
            for op in field.ops:
                op.check_place(field, self)
            earlier[field.name] = field
        for field in (field for field in self.fields if field.has(Pad)):
            added = field.name + ("_size" if field.has(Decode, RawPixels) else "_length")
            if added in earlier:
                raise RecipeError(f"Pad in {field.name!r} adds a field {added!r}. Rename yours.")

    def _check_buckets(self) -> None:
        if self.last_batch == "wrap":
            self.refuse("last_batch", 'must not be "wrap" with AspectBuckets')
        sampling = self.sampling or Sampling()
        if self.is_weighted or sampling.repeats > 1 or sampling.epoch_size:
            raise RecipeError(
                "AspectBuckets needs each sample once in an epoch, so that all epochs have the "
                "same length. Remove the weights, repeats or epoch_size. To see a source more "
                "often, list it several times in a Mix."
            )

    def replace(self, **changes: Any) -> "Recipe":
        """A validated copy with some parameters changed, as in `replace(batch_size=8)`."""
        if unknown := changes.keys() - set(self.__struct_fields__):
            raise RecipeError(
                f"A recipe has no parameter {min(unknown)!r}. "
                f"It has: {', '.join(self.__struct_fields__)}."
            )
        return Recipe(**{**msgspec.structs.asdict(self), **changes})

    def to_dict(self) -> dict[str, Any]:
        """The recipe as built-in types, with its format version. Defaults may be omitted."""
        return {"version": RECIPE_VERSION, **msgspec.to_builtins(self)}

    def to_json(self) -> str:
        """The recipe as indented JSON."""
        return msgspec.json.format(msgspec.json.encode(self._to_stored_dict())).decode()

    def to_toml(self) -> str:
        """The recipe as TOML. Needs the `toml` extra."""
        try:
            return msgspec.toml.encode(self._to_stored_dict()).decode()
        except ImportError as error:
            raise MissingExtraError.for_feature("Writing TOML", "toml") from error

    def _to_stored_dict(self) -> dict[str, Any]:
        if attachment := next(attachments(self), None):
            raise attachment.not_storable_error()
        return self.to_dict()

    @classmethod
    def from_dict(cls, data: Any) -> "Recipe":
        """Read what `to_dict` returns. Raises RecipeError if it is invalid or too new."""
        try:
            version = msgspec.convert(data, _VersionOnly).version
            if version > RECIPE_VERSION:
                raise RecipeError(
                    f"This recipe has format version {version}, and this Feedline reads up to "
                    f"{RECIPE_VERSION}. Upgrade Feedline."
                )
            return msgspec.convert({k: v for k, v in data.items() if k != "version"}, cls)
        except msgspec.ValidationError as error:
            raise RecipeError(f"Not a valid recipe: {error}") from None

    @classmethod
    def from_json(cls, text: str | bytes) -> "Recipe":
        """Read a recipe from JSON text, as `to_json` writes it."""
        try:
            return cls.from_dict(msgspec.json.decode(text))
        except _PARSE_ERRORS as error:
            raise RecipeError(f"The recipe is not valid JSON: {error}") from None

    @classmethod
    def from_toml(cls, text: str | bytes) -> "Recipe":
        """Read a recipe from TOML text, as `to_toml` writes it."""
        try:
            return cls.from_dict(msgspec.toml.decode(text))
        except _PARSE_ERRORS as error:
            raise RecipeError(f"The recipe is not valid TOML: {error}") from None
        except ImportError as error:
            raise MissingExtraError.for_feature("Reading TOML on Python 3.10", "toml") from error


class _VersionOnly(msgspec.Struct):
    version: Annotated[int, msgspec.Meta(ge=1)] = 1
