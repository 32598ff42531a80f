import keras

__all__ = ["model"]

model = keras.Sequential([keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(3, "softmax")])
model.compile("sgd", "sparse_categorical_crossentropy")


def check(page):
    assert int(model.optimizer.iterations) == 4 * len(page["train"]) > 0
    assert page["place"].exists()
    assert page["inputs"]["noise"].shape == (64, 100)
    assert page["images"].shape == (32, 299, 299, 3)
