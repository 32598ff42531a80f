import jax

__all__ = ["train_step"]

train_step = jax.jit(lambda batch: batch["image"].mean())


def check(page):
    assert page["images"].shape == (64, 224, 224, 3)
