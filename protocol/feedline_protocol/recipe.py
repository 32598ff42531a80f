"""A recipe: everything that decides what a sample is, as frozen data."""

import os
from typing import Annotated, Any, Literal

import msgspec

from feedline_protocol.errors import MissingExtraError, RecipeError
from feedline_protocol.ops import Cast, Decode, Normalize, Op, Pad, RawPixels
from feedline_protocol.ops.base import BaseOp, Form
from feedline_protocol.sampling import Sampling
from feedline_protocol.sources import Mix, Source
from feedline_protocol.spec import Name, NonNegative, Positive, Probability, Seed, Spec

RECIPE_VERSION = 1

_UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)

LastBatch = Literal["drop", "partial", "pad", "wrap"]
OnError = Literal["replace", "skip", "raise"]


class Field(Spec, frozen=True):
    """One named output: a source column, by default of the same name, and the ops it runs."""

    name: Name
    ops: tuple[Op, ...] = ()
    column: Name | None = None
    default: int | float | str | tuple[int | float, ...] | None = None
    """The value for a record that lacks the column."""
    optional: bool = False
    """Whether the field is left out when the whole source lacks the column."""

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
        self._check_normalizing()

    def _check_normalizing(self) -> None:
        if not self.ops or not isinstance(first := self.ops[0], Decode | RawPixels):
            return
        normalized = False
        for op in self.ops:
            if isinstance(op, Normalize):
                normalized = True
                for parameter in ("mean", "std"):
                    value = getattr(op, parameter)
                    if isinstance(value, tuple) and len(value) not in (1, first.channels):
                        op.refuse(
                            parameter, f"must have 1 value or {first.channels}, one a channel"
                        )
            elif isinstance(op, Cast) and normalized and not op.dtype.startswith("float"):
                op.refuse("dtype", "must be a float type after Normalize")

    def source_column(self) -> str | None:
        if self.ops and not self.ops[0].reads_field_column:
            return None
        return self.column or self.name

    def has(self, *kinds: type[BaseOp]) -> bool:
        return any(isinstance(op, kinds) for op in self.ops)


class Recipe(Spec, frozen=True):
    source: Source
    fields: tuple[Field, ...]
    batch_size: Positive | None = None
    """Samples a step on each rank. With None, each sample arrives alone."""
    shuffle: bool = False
    seed: Seed = 0
    last_batch: LastBatch = "partial"
    on_error: OnError = "raise"
    error_budget: NonNegative | Probability | None = None
    """Bad samples a rank may meet in an epoch: a count or a share. By default 10, or 1% if more."""
    sampling: Sampling | None = None

    def __post_init__(self) -> None:
        given: object = self.source
        if isinstance(given, str | os.PathLike):
            self.refuse("source", "must be a source such as sources.Auto(path), and no bare path")
        super().__post_init__()

    @property
    def has_source_weights(self) -> bool:
        return isinstance(self.source, Mix) and self.source.weights is not None

    @property
    def is_weighted(self) -> bool:
        return self.has_source_weights or bool(self.sampling and self.sampling.weights)

    def check(self) -> None:
        if self.is_weighted and not self.shuffle:
            self.refuse("shuffle", "must be True when samples or sources have weights")
        if not self.fields:
            self.refuse("fields", "must hold at least one Field")
        earlier: dict[str, Field] = {}
        for field in self.fields:
            if field.name in earlier:
                raise RecipeError(f"Recipe: two fields are named {field.name!r}. Rename one.")
            for name, kinds in filter(None, (op.field_needed() for op in field.ops)):
                if name not in earlier or not earlier[name].has(*kinds):
                    wanted = " or ".join(kind.__name__ for kind in kinds)
                    raise RecipeError(
                        f"Field {field.name!r} needs a field {name!r} with {wanted} before it, "
                        f"but those before it are {list(earlier)}."
                    )
            for op in field.ops:
                op.check_place(field, self)
            earlier[field.name] = field
        for field in (field for field in self.fields if field.has(Pad)):
            made = f"{field.name}_size" if field.has(Decode, RawPixels) else f"{field.name}_length"
            if made in earlier:
                raise RecipeError(f"Pad in {field.name!r} makes a field {made!r}. Rename yours.")

    def replace(self, **changes: Any) -> "Recipe":
        """A copy with some parameters changed."""
        if unknown := changes.keys() - set(self.__struct_fields__):
            raise RecipeError(
                f"A recipe has no parameter {min(unknown)!r}. "
                f"It has: {', '.join(self.__struct_fields__)}."
            )
        return Recipe(**{**msgspec.structs.asdict(self), **changes})

    def to_dict(self) -> dict[str, Any]:
        return {"version": RECIPE_VERSION, **msgspec.to_builtins(self)}

    def to_json(self) -> str:
        return msgspec.json.format(msgspec.json.encode(self.to_dict())).decode()

    def to_toml(self) -> str:
        try:
            return msgspec.toml.encode(self.to_dict()).decode()
        except ImportError as error:
            raise MissingExtraError.for_feature("Writing TOML", "toml") from error

    @classmethod
    def from_dict(cls, data: Any) -> "Recipe":
        try:
            version = msgspec.convert(data, _Versioned).version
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
        try:
            return cls.from_dict(msgspec.json.decode(text))
        except _UNREADABLE as error:
            raise RecipeError(f"The recipe is not valid JSON: {error}") from None

    @classmethod
    def from_toml(cls, text: str | bytes) -> "Recipe":
        try:
            return cls.from_dict(msgspec.toml.decode(text))
        except _UNREADABLE as error:
            raise RecipeError(f"The recipe is not valid TOML: {error}") from None
        except ImportError as error:
            raise MissingExtraError.for_feature("Reading TOML on Python 3.10", "toml") from error


class _Versioned(msgspec.Struct):
    version: Annotated[int, msgspec.Meta(ge=1)] = 1
