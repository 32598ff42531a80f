import lightning
import torch
from torch import nn

__all__ = ["model", "module", "optimizer", "train_step"]

model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))
optimizer = torch.optim.SGD(model.parameters(), 0.1)


def loss(images, labels):
    return nn.functional.cross_entropy(model.to(images.device)(images), labels)


def train_step(images, labels):
    optimizer.zero_grad()
    loss(images, labels).backward()
    optimizer.step()


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return loss(batch["image"], batch["label"])

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


module = Module()


def check(page):
    steps = 2 * len(page["loader"])
    assert page["trainer"].global_step == page["schedule"].last_epoch == steps > 0
