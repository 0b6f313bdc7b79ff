"""Whether a model would compute the same after it is saved and loaded."""

import torch
from torch import Tensor, nn

from torchcaps.devices import fork_rng
from torchcaps.models import Classifier
from torchcaps.models.base import evaluating
from torchcaps.ops.precision import without_autocast

# An edit such as the number of iterations may change little, and another memory layout changes the
# rounding. So the bound is strict only where some setting is known to differ.
_ROUNDING, _AFTER_AN_EDIT = 1e-4, 1e-7


def difference_in_outputs(model: Classifier, rebuilt: Classifier) -> str | None:
    """How the two differ on random images, if they do. `rebuilt` has the same weights."""
    weight = next(model.parameters())
    layers, edits = dict(model.named_modules()), []
    for name, layer in rebuilt.to(weight).named_modules():
        if hasattr(layer, "backend") and hasattr(layers.get(name), "backend"):
            layer.backend = layers[name].backend
        edits += _edits(name, layers.get(name), layer)
    tolerance = _AFTER_AN_EDIT if edits else max(_ROUNDING, torch.finfo(weight.dtype).eps)
    for own, other in zip(_outputs(model), _outputs(rebuilt), strict=True):
        if own.shape != other.shape or (own - other).norm() > tolerance * own.norm():
            return "; ".join(edits[:3]) or "a hook, a replaced method or a value outside state_dict"
    return None


def _edits(name: str, edited: nn.Module | None, usual: nn.Module) -> list[str]:
    if type(edited).__name__ != type(usual).__name__:
        return [f"{name} is a {type(edited).__name__}, not a {type(usual).__name__}"]
    return [
        f"{f'{name}.' if name else ''}{key} is {vars(edited).get(key)!r}, not {value!r}"
        for key, value in vars(usual).items()
        if isinstance(value, int | float | str)
        and key != "training"
        and vars(edited).get(key) != value
    ]


def _outputs(model: Classifier) -> list[Tensor]:
    weight = next(model.parameters())
    with fork_rng(weight.device), evaluating(model), without_autocast(weight):
        torch.default_generator.manual_seed(0)
        images = torch.rand(2, *model.config.input_shape, device="cpu")
        images[1] = (images[1] > 0.8).float()
        out = model(images.to(weight), torch.zeros(2, dtype=torch.long, device=weight.device))
    fields = out.scores, out.capsules, out.logits, out.reconstruction
    return [(out.scores if each is None else each).float().cpu() for each in fields]
