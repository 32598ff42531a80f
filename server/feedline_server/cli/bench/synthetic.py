"""JPEGs that cost as much to decode as ImageNet's, for a benchmark that is given no data."""

from pathlib import Path

import numpy as np
from PIL import Image

COUNT = 512

_CLASSES = 8
_SIZES = [(500, 375)] * 5 + [(500, 333)] * 2 + [(375, 500), (333, 500), (400, 300), (640, 480)]
_CANVAS = 1024
_QUALITY = 95


def write_photos(folder: Path, count: int = COUNT) -> None:
    """Class folders of views of one large picture, which is far quicker than painting each."""
    random = np.random.default_rng(0)
    canvas = _paint(random)
    for number in range(count):
        width, height = _SIZES[number % len(_SIZES)]
        left, top = (int(random.integers(_CANVAS - side)) for side in (width, height))
        path = folder / f"class{number % _CLASSES}" / f"{number:04}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        view = canvas.crop((left, top, left + width, top + height))
        # Most of ImageNet keeps its colour at full resolution.
        view.save(path, quality=_QUALITY, subsampling="4:4:4" if number % 4 else "4:2:0")


def _paint(random: np.random.Generator) -> Image.Image:
    """As in a photo: detail at every scale, more in brightness than in colour, and calm areas."""

    def noise(cell: int) -> np.typing.NDArray[np.float32]:
        coarse = random.standard_normal((_CANVAS // cell,) * 2, np.float32)
        return np.asarray(Image.fromarray(coarse).resize((_CANVAS,) * 2, Image.Resampling.BICUBIC))

    busy = np.clip(1 + 0.7 * noise(128), 0.1, None)
    light = 35 * noise(256) + 20 * np.sign(noise(64)) + 12 * noise(16)
    light += busy * (10 * noise(4) + 8 * noise(2) + 5 * noise(1))
    colours = [18 * noise(128) + busy * (4 * noise(8) + 3 * noise(2)) for _ in range(3)]
    pixels = np.stack([120 + light + colour for colour in colours], axis=-1)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
