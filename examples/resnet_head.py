"""A capsule head on a frozen, pretrained ResNet-50 from the Hugging Face hub.

pip install transformers
python examples/resnet_head.py [--data NAME_OR_PATH] [--images N] [--size PIXELS] [--epochs N]
"""

import argparse

import torch
from transformers import ResNetForImageClassification

from torchcaps import nn, ops
from torchcaps.data import Preprocessing, Split, load_data

BACKBONE = "microsoft/resnet-50"
# The backbone was trained on ImageNet with these statistics.
MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


@torch.no_grad()
def extract(
    backbone: torch.nn.Module, split: Split, count: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Feature maps [count, 2048, H, W] and labels. The backbone is frozen, so once is enough."""
    chosen = split.subset(torch.randperm(len(split))[:count])
    maps = [backbone((images - MEAN) / STD).last_hidden_state for images, _ in chosen.batches(32)]
    return torch.cat(maps), chosen.labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", default="mnist-sample", help="a set with a test split")
    parser.add_argument("--images", type=int, default=1000, help="the most to take from each split")
    parser.add_argument("--size", type=int, default=64, help="224 suits photographs")
    parser.add_argument("--epochs", type=int, default=10)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    preprocessing = Preprocessing((3, arguments.size, arguments.size))
    data = load_data(arguments.data, preprocessing=preprocessing)
    if data.train is None or data.test is None:
        parser.error(f"{arguments.data} needs a train and a test split")
    backbone = ResNetForImageClassification.from_pretrained(BACKBONE).resnet.eval()
    features, labels = extract(backbone, data.train, arguments.images)

    head = nn.CapsuleHead(features.shape[1], len(data.class_names))
    optimizer = torch.optim.Adam(head.parameters())
    for epoch in range(1, arguments.epochs + 1):
        for rows in torch.randperm(len(features)).split(32):
            loss = ops.margin_loss(head(features[rows]).norm(dim=-1), labels[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")

    features, labels = extract(backbone, data.test, arguments.images)
    with torch.no_grad():
        right = head(features).norm(dim=-1).argmax(1) == labels
    print(f"test accuracy: {right.float().mean():.3f}")


if __name__ == "__main__":
    main()
