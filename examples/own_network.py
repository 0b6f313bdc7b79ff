"""A network and a routing of your own: torchcaps train --import own_network.py --model mine"""

import torch
from torch import Tensor

import torchcaps
from torchcaps import nn, ops


@torchcaps.register_routing("mine")
class AgreeWithTheMean(nn.RoutingAlgorithm):
    def forward(self, u: Tensor, weight: Tensor, **_: Tensor | None) -> tuple:
        votes = torch.einsum("bik,ijkd->bijd", u, weight)
        couplings = torch.einsum("bijd,bjd->bij", votes, votes.mean(1)).softmax(2)
        return ops.squash(torch.einsum("bij,bijd->bjd", couplings, votes)), None, couplings


@torchcaps.register_model("mine")
def build(shape: tuple, classes: int, *, width: int = 16, routing: str = "mine") -> torch.nn.Module:
    return torch.nn.Sequential(
        torch.nn.Conv2d(shape[0], width, 5, stride=2, padding=2),
        torch.nn.BatchNorm2d(width),
        torch.nn.ReLU(),
        torch.nn.AdaptiveAvgPool2d(14),
        nn.PrimaryCapsules(width, 4, 8, kernel_size=5, stride=3),  # 4×4 positions, 4 capsules each.
        nn.DenseCapsules(4 * 4 * 4, 8, classes, 16, routing=routing),
    )
