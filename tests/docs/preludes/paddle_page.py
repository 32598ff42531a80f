import paddle
from paddle import nn

__all__ = ["model", "network"]

network = nn.Sequential(nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(3, 3))
model = paddle.Model(network)
model.prepare(paddle.optimizer.SGD(parameters=network.parameters()), nn.CrossEntropyLoss())


def check(page):
    assert page["loader"].epoch == 3
