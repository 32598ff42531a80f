"""A project's module whose settings a training script changes before it makes a loader."""

import abc
import enum
import functools
import threading
import types

import numpy as np
from PIL import Image

cfg = types.SimpleNamespace(size=1)
SCALE = 1
_LOCK = threading.Lock()
_MISSING = object()
_TABLE = np.arange(1 << 18)


class Config:
    size = 1


class Mode(enum.Enum):
    TRAIN = 1


@functools.lru_cache
def scale():
    return SCALE


def transform(image):
    return np.array([SCALE])


class Base(abc.ABC):
    mode = Mode.TRAIN

    @abc.abstractmethod
    def __len__(self): ...

    @property
    def size(self):
        return cfg.size


class Configured(Base):
    def __len__(self):
        return 2

    def __getitem__(self, index, missing=_MISSING):
        with _LOCK:
            unchanged = missing is _MISSING, self.mode is Mode.TRAIN, _TABLE[-1]
        return self.size, Config.size, scale(), Image.MAX_IMAGE_PIXELS, unchanged
