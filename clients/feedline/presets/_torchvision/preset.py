"""The preset that does what a torchvision transform does."""

from collections.abc import Callable
from typing import Any

from feedline.presets._arguments import SourceLike
from feedline.presets._build import label_field, make_recipe
from feedline.presets._options import preset
from feedline.presets._torchvision.translation import translate
from feedline_protocol.recipe import Field, Recipe


@preset
def from_torchvision(
    source: SourceLike,
    transform: Callable[[Any], Any] | None = None,
    *,
    batch_size: int | None,
    **options: Any,
) -> Recipe:
    """The recipe that gives what torchvision's `ImageFolder(source, transform)` gives.

    `transform` is a v1 or v2 `Compose`, a single transform, any function of a Pillow image, or
    None. Transforms become native ops as far as they match, and the rest run in `ops.Call`.
    Batches hold `image` and `label`. Other keywords, such as `shuffle=True`, go to `Recipe`.
    """
    fields = [Field("image", translate(transform).ops), label_field()]
    return make_recipe(source, fields, options, train=False, batch_size=batch_size)
