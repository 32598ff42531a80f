"""Train a timm model with DeiT's augmentation, and evaluate it with the model's own data config.

python examples/train_timm.py photos/train photos/val --model resnet18
"""

import argparse

import timm
import torch

from feedline import presets
from feedline.torch import Loader

AUGMENTATION = {
    "auto_augment": "rand-m9-mstd0.5-inc1",
    "re_prob": 0.25,
    "re_mode": "pixel",
    "mixup_alpha": 0.8,
    "cutmix_alpha": 1.0,
    "label_smoothing": 0.1,
}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train", help="class folders or any other source")
    parser.add_argument("val")
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--size", type=int, help="by default, the model's")
    parser.add_argument("--server")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=64)
    args = parser.parse_args(arguments)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = timm.create_model(args.model)
    config = timm.data.resolve_model_data_config(model, {"img_size": args.size})
    train_recipe = presets.timm(
        args.train, batch_size=args.batch_size, is_training=True, **config, **AUGMENTATION
    )
    val_recipe = presets.timm(args.val, batch_size=args.batch_size, **config)
    with (
        Loader(train_recipe, args.server, device=device) as train,
        Loader(val_recipe, args.server, device=device) as val,
    ):
        model.reset_classifier(train.num_classes)
        optimizer = torch.optim.AdamW(model.to(device).parameters())
        for epoch in range(args.epochs):
            model.train()
            for batch in train:
                loss = torch.nn.functional.cross_entropy(model(batch["image"]), batch["label"])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            model.eval()
            with torch.no_grad():
                hits = torch.cat([model(b["image"]).argmax(1) == b["label"] for b in val])
            print(f"epoch {epoch} loss {loss.item():.3f} correct {int(hits.sum())} of {len(hits)}")


if __name__ == "__main__":
    main()
