"""An ordinary ImageNet training script. Its only Feedline line is the import of DataLoader.

python examples/train_imagenet.py /data/imagenet
torchrun --nproc-per-node 2 examples/train_imagenet.py /data/imagenet

The folder holds train/ and val/, each with one folder of images for each class.
"""

import argparse
import os

import torch
from torch import distributed, nn
from torch.utils.data import DistributedSampler, Subset
from torchvision import datasets, models, transforms

from feedline.torch import DataLoader


def make_datasets(folder, size):
    normalize = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    augment = [transforms.RandomResizedCrop(size), transforms.RandomHorizontalFlip()]
    crop = [transforms.Resize(size * 8 // 7), transforms.CenterCrop(size)]
    return [
        datasets.ImageFolder(
            os.path.join(folder, part),
            transforms.Compose([*steps, transforms.ToTensor(), normalize]),
        )
        for part, steps in (("train", augment), ("val", crop))
    ]


def train(loader, model, optimizer, device):
    model.train()
    total, seen = 0.0, 0
    for images, labels in loader:
        images, labels = images.to(device, non_blocking=True), labels.to(device, non_blocking=True)
        loss = nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total, seen = total + loss.item(), seen + len(labels)
    return total / len(loader), seen


@torch.no_grad()
def validate(loader, model, device):
    model.eval()
    counts = torch.zeros(2, dtype=torch.int64, device=device)
    for images, labels in loader:
        counts[0] += (model(images.to(device)).argmax(1) == labels.to(device)).sum()
        counts[1] += len(labels)
    if distributed.is_initialized():
        distributed.all_reduce(counts)
    return counts.tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="the folder that holds train/ and val/")
    parser.add_argument("--arch", default="resnet18")
    parser.add_argument("--epochs", type=int, default=90)
    parser.add_argument("--batch-size", type=int, default=256, help="for each process")
    parser.add_argument("--lr", type=float, default=0.1)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    on_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    torch.manual_seed(args.seed)

    train_set, val_set = make_datasets(args.data, args.size)
    model = models.get_model(args.arch, num_classes=len(train_set.classes)).to(device)
    rank, sampler, trained = 0, None, model
    if distributed.is_torchelastic_launched():
        distributed.init_process_group("nccl" if on_gpu else "gloo")
        rank, sampler = distributed.get_rank(), DistributedSampler(train_set)
        val_set = Subset(val_set, range(rank, len(val_set), distributed.get_world_size()))
        trained = nn.parallel.DistributedDataParallel(model)

    options = {"batch_size": args.batch_size, "num_workers": args.workers, "pin_memory": on_gpu}
    train_loader = DataLoader(
        train_set, shuffle=sampler is None, sampler=sampler, drop_last=True, **options
    )
    val_loader = DataLoader(val_set, **options)

    optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=30, gamma=0.1)
    for epoch in range(args.epochs):
        if sampler is not None:
            sampler.set_epoch(epoch)
        loss, seen = train(train_loader, trained, optimizer, device)
        correct, count = validate(val_loader, model, device)
        schedule.step()
        if rank == 0:
            print(f"epoch {epoch}: loss {loss:.3f} on {seen} images, {correct} of {count} right")

    if distributed.is_initialized():
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
