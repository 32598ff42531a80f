"""Train a small CLIP-like model on WebDataset shards with captions, alone or under torchrun.

torchrun --nproc-per-node 2 examples/train_image_text.py "shards/train-{000..099}.tar"

Run it again after an interruption, on any number of processes, and it resumes from its checkpoint
in the middle of the epoch. Every sample is trained on exactly once in each epoch.
"""

import argparse
import itertools
import json
import os
import re
import zlib

import torch
from torch import distributed, nn
from torch.nn import functional

from feedline import Field, Recipe, Sampling, ops, sources
from feedline.torch import Loader

VOCABULARY = 2**14
WIDTH = 64


def make_recipe(args):
    image = [
        ops.Decode(),
        ops.RandomResizedCrop(args.size, scale=(0.9, 1.0)),
        ops.Normalize(mean=0.5, std=0.25),
        ops.Layout("CHW"),
    ]
    return Recipe(
        sources.WebDataset(args.shards),
        [Field("image", image), Field("caption", column=args.captions)],
        batch_size=args.batch_size,
        shuffle=True,
        sampling=Sampling(shuffle_window=args.shuffle_window),
    )


def tokenize(captions):
    """All the captions' words as hashed ids, and where each caption starts among them."""
    words = [re.findall(r"\w+", caption.lower()) for caption in captions]
    ids = [zlib.crc32(word.encode()) % VOCABULARY for word in itertools.chain(*words)]
    starts = itertools.accumulate(map(len, words[:-1]), initial=0)
    return torch.tensor(ids, dtype=torch.long), torch.tensor(list(starts))


class ImageTextModel(nn.Module):
    def __init__(self):
        super().__init__()
        layers = []
        for inputs, outputs in ((3, 32), (32, 64), (64, WIDTH)):
            convolution = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1)
            layers += [convolution, nn.GroupNorm(1, outputs), nn.ReLU()]
        head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTH, WIDTH)]
        self.image_encoder = nn.Sequential(*layers, *head)
        self.text_encoder = nn.EmbeddingBag(VOCABULARY, WIDTH)
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, images, words, starts):
        """The loss for matching each image of the batch to its caption, and the reverse."""
        pictures = functional.normalize(self.image_encoder(images))
        texts = functional.normalize(self.text_encoder(words, starts))
        logits = self.log_scale.exp() * pictures @ texts.T
        matches = torch.arange(len(logits), device=logits.device)
        return sum(functional.cross_entropy(each, matches) for each in (logits, logits.T)) / 2


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shards", help="a folder, glob or brace pattern of tar files")
    parser.add_argument("--captions", default="txt", help="a column, such as txt or json.caption")
    parser.add_argument("--server")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--shuffle-window", type=int, help="for storage that is slow at random")
    parser.add_argument("--checkpoint", default="image_text.pt")
    parser.add_argument("--save-every", type=int, default=100, help="steps")
    parser.add_argument("--trace", action="store_true", help="print each step's samples")
    return parser.parse_args()


def save(path, parts, step):
    """Replaces the file in one step, so that a kill leaves the previous checkpoint whole."""
    states = {name: part.state_dict() for name, part in parts.items()}
    torch.save({"step": step, **states}, f"{path}.new")
    os.replace(f"{path}.new", path)


def main():
    args = parse_arguments()
    on_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if on_gpu else "cpu")
    if distributed.is_torchelastic_launched():
        distributed.init_process_group("nccl" if on_gpu else "gloo")

    loader = Loader(make_recipe(args), args.server, device=device)
    torch.manual_seed(0)
    model = ImageTextModel().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    # The loader's state is the same on every rank, and fits any number of ranks.
    parts, step = {"model": model, "optimizer": optimizer, "loader": loader}, 0
    if os.path.exists(args.checkpoint):
        checkpoint = torch.load(args.checkpoint, map_location="cpu")
        step = checkpoint["step"]
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])
    if distributed.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)

    for epoch in range(loader.epoch, args.epochs):
        losses = []
        for batch in loader:
            words, starts = tokenize(batch["caption"])
            loss = model(batch["image"], words.to(device), starts.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            step += 1
            if args.trace:
                line = {"epoch": epoch, "step": step, "loss": losses[-1], "names": batch.names}
                print(json.dumps(line | {"captions": batch["caption"]}), flush=True)
            if loader.rank == 0 and step % args.save_every == 0:
                save(args.checkpoint, parts, step)
        if loader.rank == 0 and losses:
            save(args.checkpoint, parts, step)
            print(f"epoch {epoch} loss {sum(losses) / len(losses):.3f}", flush=True)

    loader.close()
    if distributed.is_initialized():
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
