import keras

__all__ = ["model"]

model = keras.Sequential([keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(3, "softmax")])
model.compile("sgd", "sparse_categorical_crossentropy")


def check(page):
    assert int(model.optimizer.iterations) > 2 * len(page["train"]) > 0
    assert page["train"].loader.epoch == 2
