"""TFRecord shards of tf.train.Example, read in any order and without TensorFlow."""

from feedline_loader.sources.tfrecord.shards import looks_like_tfrecord
from feedline_loader.sources.tfrecord.source import open_tfrecord

__all__ = ["looks_like_tfrecord", "open_tfrecord"]
