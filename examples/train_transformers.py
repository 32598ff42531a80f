"""Train an image classifier with Hugging Face's Trainer, alone or under torchrun.

python examples/train_transformers.py train val --model microsoft/resnet-50
torchrun --nproc-per-node 2 examples/train_transformers.py train val --model MODEL --resume
"""

import argparse

from transformers import AutoImageProcessor, AutoModelForImageClassification, TrainingArguments

from feedline import presets
from feedline.torch import Loader
from feedline.torch.transformers import Trainer


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(1) == prediction.label_ids).mean()}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train", help="class folders or any other source")
    parser.add_argument("validation")
    parser.add_argument("--model", required=True, help="a model's name on the Hub, or its folder")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--output", default="checkpoints")
    parser.add_argument("--resume", action="store_true", help="from the last checkpoint")
    args = parser.parse_args(arguments)

    # These arguments start the process group, so create them before using a loader.
    training = TrainingArguments(args.output, num_train_epochs=args.epochs, save_steps=100)
    processor = AutoImageProcessor.from_pretrained(args.model)
    options = {"mean": processor.image_mean, "std": processor.image_std}
    options |= {"batch_size": args.batch_size, "size": args.size}
    loader = Loader(presets.imagenet_train(args.train, **options))
    model = AutoModelForImageClassification.from_pretrained(
        args.model, id2label=dict(enumerate(loader.classes)), ignore_mismatched_sizes=True
    )
    trainer = Trainer(
        model,
        training,
        train_dataset=loader,
        eval_dataset=presets.imagenet_eval(args.validation, **options),
        compute_metrics=accuracy,
    )
    trainer.train(resume_from_checkpoint=args.resume)
    return trainer.evaluate()


if __name__ == "__main__":
    main()
