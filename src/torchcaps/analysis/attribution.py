"""Where in an image a class's score comes from."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchcaps.analysis.inference import (
    array,
    batches,
    check_images,
    evaluating,
    for_model,
    outputs,
)
from torchcaps.devices import host_by_default
from torchcaps.errors import TorchcapsError
from torchcaps.inference.scoring import finite
from torchcaps.messages import notice
from torchcaps.models import Classifier, Output
from torchcaps.nn import Couplings, record_couplings
from torchcaps.ops.checks import check_shape, check_tensor
from torchcaps.ops.labels import to_multi_hot
from torchcaps.ops.votes import divide

VOTES, GRADIENT = "votes", "gradient × input"
_SCORE_FLOOR = 4e-4  # Efficient-CapsNet scores a zero capsule √1e-7.

Extent = tuple[tuple[float, float], ...]


class NoEvidenceError(TorchcapsError):
    """The model has neither votes nor a gradient."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Evidence:
    """The maps of `evidence` for B images, and what they mean.

    Attributes:
        maps: [B, *grid], positive where a place speaks for the class.
        method: "votes", whose maps sum to the scores, or "gradient × input", an estimate.
        classes: The class that each map explains [B].
        scores: That class's score [B].
        extent: For each axis, the pixel edges (start, stop) between which the grid's equal cells
            lie. Each cell is centred on the part of the image that it sees.
    """

    maps: np.ndarray
    method: str
    classes: np.ndarray
    scores: np.ndarray
    extent: Extent


def evidence(model: Classifier, images: Tensor, classes: Tensor | None = None) -> np.ndarray:
    """Each place's share [B, *grid] of a class's score.

    Where the score is the length of v = squash(s), s = Σ_i c[i] · vote[i], and the inputs i lie on
    a grid, the map sums to the score:

        evidence[place] = Σ over i at that place of (|v| / |s|) · c[i] · vote[i] · s / |s|

    Any other model gets gradient × input, summed over channels, at its `evidence_layer` or else at
    the pixels. That is logged, and `trace_evidence` returns the method with the maps. Where the
    model has logits, the gradient is that of the class's log-odds, which do not saturate.

    Args:
        model: Any network of `create_model` or `load`.
        images: [B, C, H, W] in 0..1; or signals or volumes.
        classes: Class indices [B]. By default each image's highest score.

    Examples:
        >>> from torchcaps import create_model
        >>> model = create_model("capsnet", stem_channels=8, channels=2)
        >>> evidence(model, torch.rand(2, 1, 28, 28)).shape
        (2, 6, 6)
    """
    maps, _, _, layer = _attribute(model, images, classes)
    if layer is None:
        notice("The evidence of this %s is %s, and does not sum to a score.", model.name, GRADIENT)
    return maps


def trace_evidence(model: Classifier, images: Tensor, classes: Tensor | None = None) -> Evidence:
    """`evidence`, with its method and the place of its grid on the image.

    Examples:
        >>> from torchcaps import create_model
        >>> model = create_model("capsnet", stem_channels=8, channels=2)
        >>> found = trace_evidence(model, torch.rand(2, 1, 28, 28))
        >>> found.method, found.extent
        ('votes', ((7.5, 19.5), (7.5, 19.5)))
    """
    maps, chosen, scores, layer = _attribute(model, images, classes)
    extent: Extent = tuple((0.0, float(side)) for side in images.shape[2:])
    if layer is not None and model.evidence_layer is None:
        extent = _measure_extent(model, layer, maps.shape[1:]) or extent
    method = GRADIENT if layer is None else VOTES
    return Evidence(maps=maps, method=method, classes=chosen, scores=scores, extent=extent)


@host_by_default()
def _attribute(
    model: Classifier, images: Tensor, classes: Tensor | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray, str | None]:
    """The maps, their classes and scores, and the layer whose votes they are, if any."""
    check_images(model, images)
    if classes is not None:
        check_tensor("classes", classes)
        check_shape("classes", classes, (len(images),))
        like = torch.empty(len(images), model.config.num_classes)
        classes = to_multi_hot("classes", classes.cpu(), like).argmax(1)
    parts, layer = [], None
    with record_couplings(model) as records:
        for out, _, rows in outputs(model, images):
            found = vote_shares(model, out, records[-1]) if records else None
            if found is None or not found[1]:
                layer = None
                break
            layer, chosen = records[-1].layer, _chosen(out, classes, rows)
            parts.append((found[0].movedim(-1, 1)[range(len(chosen)), chosen], chosen, out.scores))
            records.clear()
    if layer is None:
        parts = [
            gradient_times_input(model, images[rows], None if classes is None else classes[rows])
            for rows in batches(model, len(images))
        ]
    maps, chosen, scores = (torch.cat(part) for part in zip(*parts, strict=True))
    own = finite(scores).gather(1, chosen.cpu()[:, None])[:, 0]
    return array(maps), array(chosen), array(own), layer


def _chosen(out: Output, classes: Tensor | None, rows: slice = slice(None)) -> Tensor:
    return out.scores.argmax(1) if classes is None else classes[rows].to(out.scores.device)


def vote_shares(model: Classifier, out: Output, last: Couplings) -> tuple[Tensor, Tensor] | None:
    """Each place's share [B, *grid, J] of the scores, and whether they really are its lengths."""
    if last.evidence is None or last.grid_of != "inputs" or len(last.grid) != model.config.dims:
        return None
    shares = last.evidence.sum(-2)
    if (len(shares), shares.shape[-1]) != out.scores.shape:
        return None
    total, scores = shares.flatten(1, -2).sum(1), out.scores.to(shares.dtype)
    lengths = scores if out.capsules is None else out.capsules.to(shares.dtype).norm(dim=2)
    precision = max(1e-4, 4 * torch.finfo(last.values.dtype).eps)
    rounding = precision * last.evidence.abs().flatten(1, -2).sum(1)
    # Whatever a network does after its last routed layer shows as a difference here.
    agree = ((total - lengths).abs() <= rounding) & (
        (scores - lengths).abs() <= _SCORE_FLOOR + rounding
    )
    return (shares.movedim((0, -1), (-2, -1)) * divide(scores, total)).movedim(-2, 0), agree.all()


def gradient_times_input(
    model: Classifier, images: Tensor, classes: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The maps of one batch, their classes and all scores, on the model's device."""
    inputs: list[Tensor] = []

    def cut(_: object, __: object, x: Tensor) -> Tensor:
        """The graph starts here, so a frozen encoder before it needs no gradient."""
        inputs.append(x.detach().clone().requires_grad_())
        return inputs[-1].clone()  # The next layer may work in place.

    with _differentiating(model):
        images = for_model(model, images)
        if model.evidence_layer is None:
            out = model(cut(None, None, images))
        else:
            with model.get_submodule(model.evidence_layer).register_forward_hook(cut):
                out = model(images)
        chosen = _chosen(out, classes)
        own = chosen[:, None] == torch.arange(out.scores.shape[1], device=chosen.device)
        target = ((out.scores if out.logits is None else out.logits) * own).sum()
        if out.logits is not None and not model.multi_label:
            target = target - out.logits.masked_fill(own, -torch.inf).logsumexp(1).sum()
        gradient = _gradient(target, inputs[-1]) if inputs else None
    if gradient is None:
        raise NoEvidenceError(
            f"this {model.name} gives no evidence: no gradient leads from its scores to its input"
        )
    return (gradient * inputs[-1].detach()).sum(1), chosen, out.scores.detach()


@contextmanager
def _differentiating(model: Classifier) -> Iterator[None]:
    with torch.inference_mode(False), evaluating(model), torch.enable_grad():
        yield


def _gradient(value: Tensor, x: Tensor) -> Tensor | None:
    if not value.requires_grad:
        return None
    return torch.autograd.grad(value, x, retain_graph=True, allow_unused=True)[0]


@host_by_default()
def _measure_extent(model: Classifier, layer: str, grid: tuple[int, ...]) -> Extent | None:
    """Finds a layer's grid on the image, from the pixels that a few of its rows depend on.

    This serves any crop, stride and padding. It gives None if every row sees the whole image.
    """
    inputs: list[Any] = []
    hook = model.get_submodule(layer).register_forward_pre_hook(lambda _, x: inputs.extend(x[:1]))
    generator, extent = torch.Generator().manual_seed(0), []
    with hook, _differentiating(model):
        noise = torch.rand(2, *model.config.input_shape, generator=generator)
        images = for_model(model, noise).requires_grad_()
        model(images.clone())
        if not inputs:
            return None
        u = inputs[-1]  # A head takes features [B, C, *grid], and other layers capsules.
        cells = u.movedim(1, -1) if u.shape[2:] == grid else u.reshape(len(u), *grid, -1)
        cells = cells * torch.randn(cells.shape, generator=generator).to(cells)
        for axis, count in enumerate(grid):
            side = images.shape[2 + axis]
            firsts: dict[int, int] = {}
            lasts: dict[int, int] = {}
            for row in np.unique(np.clip([0, 1, count // 2, count - 2, count - 1], 0, count - 1)):
                if (gradient := _gradient(cells.select(1 + axis, row).sum(), images)) is None:
                    return None
                reach = array(gradient.abs().movedim(2 + axis, 0).flatten(1).sum(1))
                seen = np.flatnonzero(reach >= 1e-4 * reach.max())  # Above a transform's rounding.
                # An edge on the image's own may have been cut off there.
                firsts |= {row: seen[0]} if seen.size and seen[0] > 0 else {}
                lasts |= {row: seen[-1] + 1} if seen.size and seen[-1] + 1 < side else {}
            extent.append(_span(firsts, lasts, count) or (0.0, float(side)))
    return tuple(extent)


def _span(firsts: dict[int, int], lasts: dict[int, int], count: int) -> tuple[float, float] | None:
    """Fits parallel lines to the two edges of some rows; the cells' centres lie between them."""
    if not firsts or not lasts or len(firsts) + len(lasts) < 3:
        return None
    terms = [(row, 1, -1) for row in firsts] + [(row, 1, 1) for row in lasts]
    step, centre, _ = np.linalg.lstsq(np.array(terms), [*firsts.values(), *lasts.values()])[0]
    start, stop = (round(float(centre + step * row), 2) for row in (-0.5, count - 0.5))
    return (start, stop) if start < stop else None
