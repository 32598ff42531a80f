"""Weighted sampling, subsets, repeated augmentation, and the kind of shuffle."""

from typing import Annotated, ClassVar

import msgspec

from feedline_protocol.spec import Name, NonNegative, Positive, Seed, Spec, bools_to_ints

Weight = Annotated[float, msgspec.Meta(ge=0)]


class Sampling(Spec, frozen=True):
    """Which samples an epoch contains, and how often. Pass it to a recipe as `sampling=`.

    weights: One number per sample id, the name of a column that holds such numbers, or "balanced"
    to give each class an equal share.
    ids: Use only the samples with these ids.
    fraction: Use only this share of the samples. `fraction_seed` fixes the subset for all epochs.
    repeats: Give each sample this many times in a row, with different random draws each time.
    epoch_size: The number of rows in an epoch. By default, the number of samples in use.
    reshuffle: If False, a shuffled recipe keeps epoch 0's order in every epoch. Random ops still
    draw new values in each epoch.
    shuffle_window: Shuffle shards or row groups, then samples within windows of about this many, so
    that storage is read in runs. 0 shuffles all samples together, which is the default unless the
    format cannot be read at random.
    """

    _converters: ClassVar = {"weights": bools_to_ints}
    _rules: ClassVar = {
        "weights": 'must be numbers from 0 up, the name of a column, or "balanced"',
        "ids": "must be sample ids (for a mask, pass numpy.flatnonzero(mask))",
        "shuffle_window": "must be a number of samples, or 0 to shuffle all samples together",
    }

    weights: Name | tuple[Weight, ...] | None = None
    ids: tuple[NonNegative, ...] | None = None
    fraction: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    fraction_seed: Seed = 0
    repeats: Positive = 1
    epoch_size: Positive | None = None
    reshuffle: bool = True
    shuffle_window: NonNegative | None = None

    def check(self) -> None:
        if isinstance(self.weights, tuple) and not any(self.weights):
            self.refuse("weights", "must hold at least one number above 0")
        if self.ids is not None and not 0 < len(set(self.ids)) == len(self.ids):
            self.refuse("ids", "must hold at least one id, without duplicates")
