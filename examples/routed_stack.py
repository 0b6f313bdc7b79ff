"""A stack of three routed layers, trained on digits in a plain PyTorch loop.

python examples/routed_stack.py [--data NAME_OR_PATH] [--routing NAME] [--epochs N]
"""

import argparse
import math

import torch

from torchcaps import nn, ops
from torchcaps.data import load_data

LOSSES = {
    "margin": ops.margin_loss,
    "spread": ops.spread_loss,
    "cross-entropy": lambda scores, labels: torch.nn.functional.nll_loss(scores.log(), labels),
}


class RoutedStack(torch.nn.Module):
    def __init__(self, shape: tuple[int, int, int], num_classes: int, routing: str) -> None:
        super().__init__()
        self.stem = torch.nn.Sequential(
            torch.nn.Conv2d(shape[0], 16, 5, stride=2, padding=2),
            torch.nn.BatchNorm2d(16),
            torch.nn.ReLU(),
        )
        self.primary = nn.PrimaryCapsules(16, 4, 8, kernel_size=5, stride=2, padding="same")
        self.parts = nn.ConvCapsules(4, 8, 4, 8, routing=routing, stride=2, padding="valid")
        self.wholes = nn.ConvCapsules(4, 8, 6, 8, routing=routing, kernel_size=2, padding="valid")
        size = [math.ceil(side / 2) for side in shape[1:]]
        for layer in (self.primary, self.parts, self.wholes):
            size = layer.output_size(size)
        self.classes = nn.DenseCapsules(math.prod(size) * 6, 8, num_classes, 16, routing=routing)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        capsules = self.wholes(self.parts(self.primary(self.stem(images))))  # [B, H, W, 6, 8]
        return self.classes.classify(capsules).scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", default="mnist-sample", help="a set with a test split")
    parser.add_argument("--routing", default="dynamic", choices=nn.list_routings())
    parser.add_argument("--epochs", type=int, default=5)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    data = load_data(arguments.data, image_size=28)
    if data.train is None or data.test is None:
        parser.error(f"{arguments.data} needs a train and a test split")
    model = RoutedStack(data.preprocessing.shape, len(data.class_names), arguments.routing)
    criterion = LOSSES[model.classes.loss]
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for epoch in range(1, arguments.epochs + 1):
        for rows in torch.randperm(len(data.train)).split(32):
            loss = criterion(model(data.train.images(rows)), data.train.labels[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")

    model.eval()
    with torch.no_grad():
        right = [model(images).argmax(1) == labels for images, labels in data.test.batches(100)]
    print(f"test accuracy: {torch.cat(right).float().mean():.3f}")


if __name__ == "__main__":
    main()
