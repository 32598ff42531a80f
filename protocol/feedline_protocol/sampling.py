"""Which samples an epoch holds, and how often, when that is not each of them once."""

from typing import Annotated, Literal

import msgspec

from feedline_protocol.spec import NonNegative, Positive, Seed, Spec

Weight = Annotated[float, msgspec.Meta(ge=0)]


class Sampling(Spec, frozen=True):
    weights: Literal["balanced"] | tuple[Weight, ...] | None = None
    """One number for each sample id, or "balanced" for an equal share for each class."""
    ids: tuple[NonNegative, ...] | None = None
    """Use only these samples."""
    fraction: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    """Use only this share of the samples, chosen by `fraction_seed` and the same in each epoch."""
    fraction_seed: Seed = 0
    repeats: Positive = 1
    """Give each sample so many times in a row, with other random draws each time."""
    epoch_size: Positive | None = None
    """The positions in an epoch; by default the number of samples in use."""

    def check(self) -> None:
        if isinstance(self.weights, tuple) and not any(self.weights):
            self.refuse("weights", "must hold at least one number above 0")
        if self.ids is not None and not 0 < len(set(self.ids)) == len(self.ids):
            self.refuse("ids", "must hold at least one id, and none twice")
