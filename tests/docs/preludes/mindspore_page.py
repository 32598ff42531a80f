import json

import mindspore
from mindspore import nn

__all__ = ["model"]

network = nn.SequentialCell([nn.Conv2d(3, 3, 1, stride=32), nn.Flatten(), nn.Dense(3 * 7 * 5, 3)])
model = mindspore.Model(network, nn.CrossEntropyLoss(), nn.SGD(network.trainable_params()))


def check(page):
    assert page["data"].loader.epoch == 2
    page["state"].load_state_dict(json.loads(mindspore.load_checkpoint("run.ckpt")["loader"]))
    assert page["data"].loader.epoch == 1
