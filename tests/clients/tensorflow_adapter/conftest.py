import numpy as np
import pytest

from support.images import picture


@pytest.fixture(scope="session")
def captioned(tmp_path_factory):
    """StackGAN's records, written by TensorFlow: the path, the images and the captions."""
    import tensorflow as tf

    def integers(values):
        return tf.train.Feature(int64_list=tf.train.Int64List(value=values))

    random = np.random.default_rng(0)
    images = [np.asarray(picture(n, 30 + 23 * n, 301 - 27 * n)) for n in range(10)]
    captions = [random.standard_normal((2 + n % 4, 1024), np.float32) for n in range(10)]
    path = tmp_path_factory.mktemp("captioned") / "birds.tfrecord"
    with tf.io.TFRecordWriter(str(path)) as writer:
        for image, caption in zip(images, captions, strict=True):
            features = {
                "image": tf.train.Feature(bytes_list=tf.train.BytesList(value=[image.tobytes()])),
                "image_shape": integers([image.shape[1], image.shape[0], 3]),
                "caption": tf.train.Feature(float_list=tf.train.FloatList(value=caption.ravel())),
                "caption_shape": integers(caption.shape),
            }
            example = tf.train.Example(features=tf.train.Features(feature=features))
            writer.write(example.SerializeToString())
    return path, images, captions
