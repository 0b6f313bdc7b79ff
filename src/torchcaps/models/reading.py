"""What the numbers [B, J] are that a user's network returns: logits, or scores already."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

import torch
from torch import Tensor, nn

Reading = Literal["logits", "one-signed", "scores", "probabilities"]

# Of the weights in each trial. Large ones show whether the numbers have a bound.
_GAINS = (1, 1, 1, 1, 2, 2, 4, 16)


def reading_of(network: nn.Module, images: Tensor, keywords: dict[str, None]) -> Reading:
    """It is tried with other weights, since a network's first logits may lie in 0..1 by chance."""
    seen = torch.empty(0)
    with suppress(RuntimeError, ValueError, AssertionError):  # It may refuse such weights.
        for weights in _random_weights(network):
            out = torch.func.functional_call(network, weights, (images,), keywords)
            if not isinstance(out, Tensor):  # An `Output` says it itself.
                return "logits"
            seen = torch.cat([seen, out[out.isfinite().all(1)].float().cpu()])
            if (seen < 0).any() and (seen > 0).any():
                return "logits"
        if seen.any():
            if seen.min() < 0 or seen.max() > 1.001:
                return "one-signed"
            are_shares = seen.shape[1] > 1 and (seen.sum(1) - 1).abs().max() < 1e-3
            return "probabilities" if are_shares else "scores"
    return "logits"


def _random_weights(network: nn.Module) -> Iterator[dict[str, Tensor]]:
    """They do not depend on the first weights, so that every seed leads to the same reading."""
    generator = torch.Generator().manual_seed(0)
    trained = {name: p for name, p in network.named_parameters() if p.requires_grad}
    for gain in _GAINS:
        weights = {}
        for name, weight in trained.items():
            fan_in = max(weight.shape[1:].numel(), 1)
            noise = torch.randn(weight.shape, generator=generator, device="cpu")
            weights[name] = (noise * gain / fan_in**0.5).to(weight)
        yield weights
