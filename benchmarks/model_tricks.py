"""Times a gradient of the `cnn` as it is, and with each of its tricks undone in turn.

On a CPU the clock is the process's own, which other programs on the machine disturb least.
"""

import argparse
import time
from collections.abc import Iterator

import harness
import torch
from harness import Row
from matplotlib.figure import Figure
from torch import nn

from ddp_byz.tasks import make_model

SHAPE, CLASSES = (1, 28, 28), 10


def without_channels_last(model: nn.Sequential) -> None:
    plain = nn.Conv2d(SHAPE[0], 32, 3)
    plain.load_state_dict(model[0].state_dict())
    model[0] = plain


def with_relu_before_pooling(model: nn.Sequential) -> None:
    model[3], model[4] = model[4], model[3]


def with_torchs_dropout(model: nn.Sequential) -> None:
    for index, layer in enumerate(model):
        if isinstance(layer, nn.Dropout):
            model[index] = nn.Dropout(layer.p)


VARIANTS = {
    "as it is": [],
    "without channels last": [without_channels_last],
    "ReLU before pooling": [with_relu_before_pooling],
    "torch's dropout": [with_torchs_dropout],
    "all three undone": [without_channels_last, with_relu_before_pooling, with_torchs_dropout],
}


def measure(args: argparse.Namespace) -> Iterator[Row]:
    images = torch.randn(args.batch_size, *SHAPE, device=args.device)
    labels = torch.randint(CLASSES, (args.batch_size,), device=args.device)
    clock = time.process_time if args.device == "cpu" else lambda: harness.clock("cuda")
    models = {}
    for name, changes in VARIANTS.items():
        torch.manual_seed(0)
        models[name] = make_model("cnn", SHAPE, CLASSES)
        for change in changes:
            change(models[name])
        models[name].to(args.device)

    samples = {name: [] for name in models}
    for _ in range(args.repeats):  # in turns, so that a slow spell falls on all alike
        for name, model in models.items():
            start = clock()
            loss = nn.functional.cross_entropy(model(images), labels)
            torch.autograd.grad(loss, list(model.parameters()))
            samples[name].append(clock() - start)

    expected = models["as it is"].eval()(images).detach()
    for name, model in models.items():
        seconds = min(samples[name])
        row = {"name": name, "seconds": seconds, "ratio": seconds / min(samples["as it is"])}
        if harness.relative_error(model.eval()(images).detach(), expected) > 1e-3:
            row["disagreements"] = [f"{name}: other logits"]
        yield row


COLUMNS = {
    "cnn": (22, lambda row: row["name"]),
    "ms": (6, lambda row: harness.milliseconds(row["seconds"])),
    "/ as it is": (10, lambda row: harness.times(row["ratio"])),
}


def plot(rows: list[Row]) -> Figure:
    figure = Figure(figsize=(7, 3), layout="constrained")
    panel = figure.add_subplot(xlabel="milliseconds for a gradient")
    panel.barh([row["name"] for row in rows], [1000 * row["seconds"] for row in rows])
    panel.invert_yaxis()
    return figure


def main() -> None:
    parser = harness.flags(__doc__)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=100)
    args = parser.parse_args()
    harness.report("model_tricks", args, measure(args), COLUMNS, plot)


if __name__ == "__main__":
    main()
