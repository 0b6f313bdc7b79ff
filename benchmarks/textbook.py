"""The papers' equations in plain PyTorch: the baseline that the kernels are timed against.

Nothing here is slowed on purpose. Votes come from one einsum, the convolutional transform is one
grouped convolution, and weights are never copied for each sample. The parameters have the names
of torchcaps's, and tests/test_benchmarks.py checks that both compute the same loss.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchcaps import create_model

# Each has the same name and arguments in torchcaps.ops.
ROUTINGS = {
    "dynamic": "dynamic_routing",
    "self-attention": "self_attention_routing",
    "self-routing": "self_routing",
    "inverted-dot": "inverted_dot_routing",
    "em": "em_routing",
}


def squash(s: Tensor) -> Tensor:
    square = s.square().sum(-1, keepdim=True)
    return s * square / (1 + square) / (square + 1e-12).sqrt()


def dynamic_routing(u: Tensor, weight: Tensor, iterations: int = 3) -> Tensor:
    votes = torch.einsum("bik,ijkd->bijd", u, weight)
    logits = votes.new_zeros(votes.shape[:3])
    for iteration in range(iterations):
        v = squash((logits.softmax(2).unsqueeze(3) * votes).sum(1))
        if iteration < iterations - 1:
            logits = logits + (votes * v.unsqueeze(1)).sum(3)
    return v


def self_attention_routing(u: Tensor, weight: Tensor, prior: Tensor) -> Tensor:
    votes = torch.einsum("bik,ijkd->bijd", u, weight)
    c = ((votes * votes.sum(1, keepdim=True)).sum(3) / votes.shape[3] ** 0.5).softmax(2)
    s = ((c + prior).unsqueeze(3) * votes).sum(1)
    length = s.norm(dim=2, keepdim=True)
    return (1 - (-length).exp()) * s / length


def self_routing(
    u: Tensor, weight: Tensor, activation: Tensor, gate_weight: Tensor, gate_bias: Tensor
) -> tuple[Tensor, Tensor]:
    votes = torch.einsum("bik,ijkd->bijd", u, weight)
    c = (torch.einsum("bik,ijk->bij", u, gate_weight) + gate_bias).softmax(2)
    w = c * activation.unsqueeze(2)
    poses = (w.unsqueeze(3) * votes).sum(1) / w.sum(1).unsqueeze(2)
    return poses, w.sum(1) / activation.sum(1, keepdim=True)


def inverted_dot_routing(
    u: Tensor, weight: Tensor, norm_weight: Tensor, norm_bias: Tensor
) -> Tensor:
    votes = torch.einsum("bik,ijkd->bijd", u, weight)
    J, D = votes.shape[2:]
    poses = F.layer_norm(votes.sum(1) / J, (D,), norm_weight, norm_bias)
    c = ((votes * poses.unsqueeze(1)).sum(3) / D**0.5).softmax(2)
    return F.layer_norm((c.unsqueeze(3) * votes).sum(1), (D,), norm_weight, norm_bias)


def em_routing(
    u: Tensor, weight: Tensor, activation: Tensor, beta_u: Tensor, beta_a: Tensor
) -> tuple[Tensor, Tensor]:
    votes = torch.einsum("bik,ijkd->bijd", u, weight)
    I, J = votes.shape[1:3]
    c = votes.new_full(votes.shape[:3], 1 / J)
    for t in (1, 2, 3):
        w = (c * activation.unsqueeze(2)).unsqueeze(3)
        m = w.sum(1, keepdim=True)
        poses = (w * votes).sum(1, keepdim=True) / (m + 1e-9)
        square = (votes - poses).square()
        variance = (w * square).sum(1, keepdim=True) / (m + 1e-9) + 1e-9
        cost = 100 * J / I * (m * (beta_u[:, None] + variance.log() / 2)).sum(3)
        a = torch.sigmoid(0.01 * (1 - 0.95**t) * (beta_a - cost))
        if t < 3:
            c = ((a + 1e-9).log() - (square / variance + variance.log()).sum(3) / 2).softmax(2)
    return poses[:, 0], a[:, 0]


def other_inputs(routing: str, u: Tensor, weight: Tensor) -> dict[str, Tensor]:
    """Random values for what a routing takes beside these two."""
    (B, I, K), (T, J, _, D) = u.shape, weight.shape
    shapes = {
        "self-attention": {"prior": (T, J)},
        "self-routing": {"activation": (B, I), "gate_weight": (T, J, K), "gate_bias": (T, J)},
        "inverted-dot": {"norm_weight": (D,), "norm_bias": (D,)},
        "em": {"activation": (B, I), "beta_u": (J,), "beta_a": (J,)},
    }.get(routing, {})
    return {
        name: torch.rand(shape, device=u.device, requires_grad=True)
        for name, shape in shapes.items()
    }


class Textbook(nn.Module):
    """CapsNet or AR CapsNet on 1×28×28. Returns the loss if given labels, else the scores."""

    def __init__(self, name: str, *, channels_last: bool = False) -> None:
        super().__init__()
        self.is_capsnet = name == "capsnet"
        self.held = create_model(name)  # Only holds the parameters.
        self.layout = torch.channels_last if channels_last else torch.contiguous_format
        for parameter in self.parameters():
            if parameter.dim() == 4 and parameter.shape[2:] in ((3, 3), (9, 9)):
                parameter.data = parameter.data.to(memory_format=self.layout)

    def forward(self, images: Tensor, labels: Tensor | None = None) -> Tensor:
        x = images.to(memory_format=self.layout)
        v = (self._capsnet(x) if self.is_capsnet else self._ar_capsnet(x)).float()
        scores = v.norm(dim=2) / (1 if self.is_capsnet else v.shape[2] ** 0.5)
        if labels is None:
            return scores
        present = F.one_hot(labels, 10).float()
        margin = present * (0.9 - scores).relu().square()
        margin = margin + 0.5 * (1 - present) * (scores - 0.1).relu().square()
        first, second, last = self.held.decoder.layers
        picture = last(second(first((v * present.unsqueeze(2)).flatten(1)).relu()).relu()).sigmoid()
        error = (picture - images.flatten(1)).square()
        reconstruction = 0.0005 * error.sum(1).mean() if self.is_capsnet else 0.3 * error.mean()
        return margin.sum(1).mean() + reconstruction

    def _capsnet(self, x: Tensor) -> Tensor:
        stem, primary = self.held.stem, self.held.primary.convolution
        x = F.conv2d(F.conv2d(x, stem.weight, stem.bias).relu(), primary.weight, primary.bias, 2)
        u = squash(x.permute(0, 2, 3, 1).reshape(len(x), -1, 8))
        return dynamic_routing(u, self.held.classes.weight)

    def _ar_capsnet(self, x: Tensor) -> Tensor:
        for block in self.held.stem:
            x = block.norm(
                F.conv2d(x, block.convolution.weight, block.convolution.bias, 1, 1)
            ).relu()
        primary = self.held.primary.convolution
        x = F.conv2d(F.pad(x, (0, 1, 0, 1)), primary.weight, primary.bias, 2).relu()
        x = self._activate(x.unflatten(1, (8, 16)), self.held.primary_activation)
        x = F.pad(F.dropout(x, 0.5, self.training), (0, 1, 0, 1))
        x = self._attend(x, self.held.layers[0], stride=2)
        x = self._attend(F.dropout(x, 0.5, self.training), self.held.classes, stride=1)
        return x.reshape(len(x), 10, 32)

    def _attend(self, x: Tensor, layer: nn.Module, stride: int) -> Tensor:
        weight, bias = layer.transform_weight.flatten(0, 2), layer.transform_bias
        votes = F.conv2d(x, weight, bias.flatten(), stride, groups=8).unflatten(1, bias.shape)
        couplings = torch.einsum("bpndhw,nmpd->bmnhw", votes, layer.attention_weight).softmax(1)
        return self._activate((couplings.unsqueeze(3) * votes).sum(1), layer.activation)

    def _activate(self, s: Tensor, layer: nn.Module) -> Tensor:
        z = torch.einsum("bndhw,ned->bnehw", s, layer.weight) + layer.bias[:, :, None, None]
        return z.tanh().flatten(1, 2).contiguous(memory_format=self.layout)
