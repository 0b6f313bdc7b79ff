"""A pretrained image encoder from `transformers`: safetensors only, and never remote code."""

import inspect
import json
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchcaps.errors import TorchcapsError
from torchcaps.messages import format_list
from torchcaps.models.adaptation import format_size, stride_to_fit
from torchcaps.models.backbone_files import BackboneFiles
from torchcaps.models.backbone_pixels import describe_pixels
from torchcaps.models.loss import shrink

_USUAL_SIDE = 224
_MAX_POSITIONS = 64  # Larger maps are pooled, which makes a head's step as much cheaper.
_MAX_EXTRA_TOKENS = 16  # A class token and registers, which come before the patches.
_STRIDES = (2, 4, 8, 16, 32, 64)  # Of the last tokens of a transformer with several stages.
# Labels are of no use here, and the rest could name code to fetch or to import.
_LEFT_OUT = ("id2label", "label2id", "auto_map", "attn_implementation", "quantization_config")


class UnfitSizeError(TorchcapsError):
    """The backbone cannot take images of this size."""


def describe_backbone(name: str) -> dict[str, Any]:
    """All but the weights that is needed to build a hub model or a folder's model again."""
    with _transformers(name):
        files = BackboneFiles.latest(name)
        config = _architecture(files.settings("config.json"), name)
        pixels = describe_pixels(files, config)
    settings = _plain(config.to_diff_dict())
    return {"name": name, "revision": files.revision, "config": settings, **pixels}


def native_size(description: Mapping[str, Any]) -> tuple[int, int]:
    """The size that it learned on."""
    size = description["config"].get("image_size") or _USUAL_SIDE
    return (size, size) if isinstance(size, int) else (size[-2], size[-1])


def input_size(size: Sequence[int], description: Mapping[str, Any]) -> tuple[int, ...]:
    """Whole patches in the images' proportions; small images grow to what backbones learn on."""
    patch = description["config"].get("patch_size")
    step, scale = patch if isinstance(patch, int) else 1, max(1, _USUAL_SIDE / max(size))
    return tuple(step * max(round(side * scale / step), math.ceil(32 / step)) for side in size)


class Backbone(nn.Module):
    """Images [B, 1 or 3, H, W] in 0..1 to a feature map [B, C, H', W'].

    It always runs as in evaluation: a few hundred images would only spoil its batch norm.
    """

    def __init__(
        self,
        description: Mapping[str, Any],
        size: Sequence[int],
        unfreeze: int,
        *,
        pretrained: bool,
    ) -> None:
        super().__init__()
        name = self._name = description["name"]
        self.size, self._bgr = tuple(size), description.get("bgr", False)
        self._strides = description.get("strides", _STRIDES)
        self.network = _network(description, pretrained).requires_grad_(False)
        # LeViT keeps these in evaluation mode, however its weights are loaded or trained.
        self._caching = [m for m in self.network.modules() if hasattr(m, "attention_bias_cache")]
        self._channels = getattr(self.network.config, "num_channels", 3)
        self.mean, self.std = (
            nn.Buffer(torch.tensor(description[key]).float().reshape(-1, 1, 1))
            for key in ("image_mean", "image_std")
        )
        takes = inspect.signature(self.network.forward).parameters
        self._keywords = dict.fromkeys(takes.keys() & {"interpolate_pos_encoding"}, True)
        blocks = _blocks(self.network)
        if unfreeze > len(blocks):
            raise TorchcapsError(f"unfreeze: {name} has {len(blocks)} blocks, not {unfreeze}")
        for block in blocks[len(blocks) - unfreeze :]:
            block.requires_grad_()
        try:
            with torch.no_grad():
                self.width = self.eval()(torch.zeros(1, self._channels, *size)).shape[1]
        except Exception as error:  # Each architecture fails in its own way.
            raise UnfitSizeError(
                f"the backbone {name}, which learned on {format_size(native_size(description))}, "
                f"gives no feature map for a backbone_size of {format_size(size)}: {error}"
            ) from error

    def settings(self) -> object:
        """All but the weights that its features depend on."""
        config = _plain(self.network.config.to_dict())  # It has the library's version too.
        return json.dumps(config, sort_keys=True), self.size, self._bgr, tuple(self._strides)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[2:] != self.size:
            images = F.interpolate(images, self.size, mode="bilinear")
        for layer in self._caching:
            layer.attention_bias_cache.clear()
        images = images.flip(1) if self._bgr else images
        pixels = (images.expand(-1, self._channels, -1, -1) - self.mean) / self.std
        x = self.network(pixel_values=pixels, **self._keywords).last_hidden_state
        x = self._on_grid(x) if x.dim() == 3 else x
        stride = stride_to_fit(x.shape[2:], _MAX_POSITIONS)
        return shrink(x.to(images.dtype), [math.ceil(side / stride) for side in x.shape[2:]])

    def renamed(self, weights: Mapping[str, Tensor], prefix: str) -> Mapping[str, Tensor]:
        """Releases of `transformers` rename layers, and translate the earlier names on loading."""
        own = {key.removeprefix(prefix): t for key, t in weights.items() if key.startswith(prefix)}
        if own.keys() == self.network.state_dict().keys():
            return weights
        with _transformers(self._name):
            network, missing = _loaded(self.network.config, own)
        others = {key: tensor for key, tensor in weights.items() if not key.startswith(prefix)}
        return weights if missing else others | network.state_dict(prefix=prefix)

    def _on_grid(self, tokens: Tensor) -> Tensor:
        """A transformer's tokens [B, N, C] as a map."""
        patch = getattr(self.network.config, "patch_size", None)
        for stride in [patch, *self._strides] if isinstance(patch, int) else self._strides:
            rows, columns = (math.ceil(side / stride) for side in self.size)
            if 0 <= (extra := tokens.shape[1] - rows * columns) <= _MAX_EXTRA_TOKENS:
                return tokens[:, extra:].mT.unflatten(2, (rows, columns))
        raise ValueError(f"its {tokens.shape[1]} tokens lie on no grid")


def with_current_names(model: nn.Module, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Saved weights, under the names that the layers of the model's backbone have now."""
    for name, layer in model.named_modules():
        if isinstance(layer, Backbone):
            weights = layer.renamed(weights, f"{name}.network.")
    return weights


def _plain(config: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key[0] != "_" and key not in _LEFT_OUT}
    return json.loads(json.dumps(kept, default=str))


def _architecture(settings: Mapping[str, Any], name: str) -> Any:
    transformers, kind = import_module("transformers"), str(settings.get("model_type"))
    if kind not in transformers.CONFIG_MAPPING or "timm" in kind:
        raise TorchcapsError(
            f"the backbone {name} needs code that is not part of transformers, which torchcaps "
            "never runs"
        )
    config = transformers.AutoConfig.for_model(**_plain(settings))
    network = transformers.MODEL_MAPPING.get(type(config), None)
    takes = getattr(network, "main_input_name", None)
    if takes != "pixel_values" or getattr(config, "is_encoder_decoder", False) or "mae" in kind:
        raise TorchcapsError(
            f"the backbone {name} is a {kind} model, not a plain image encoder such as "
            "facebook/dinov2-small"
        )
    return config


def _network(description: Mapping[str, Any], pretrained: bool) -> Any:
    name, settings = description["name"], description["config"]
    with _transformers(name):
        config = _architecture(settings, name)
        if not pretrained:
            kind, keywords = _class_of(config)
            return kind(config, **keywords).float()
        files = BackboneFiles(name, description["revision"])
        network, missing = _loaded(config, files.weights(settings.get("transformers_weights")))
    if missing:
        raise TorchcapsError(f"the backbone {name} lacks the weights {format_list(missing)}")
    return network


def _class_of(config: Any) -> tuple[Any, dict[str, bool]]:
    """The bare encoder's class, and the keywords that leave out its pooling layer."""
    kind = import_module("transformers").MODEL_MAPPING[type(config)]
    pools = "add_pooling_layer" in inspect.signature(kind).parameters
    return kind, {"add_pooling_layer": False} if pools else {}


def _loaded(config: Any, weights: Mapping[str, Tensor]) -> tuple[Any, list[str]]:
    """The network, and the names of the weights that were not found."""
    kind, keywords = _class_of(config)
    network, found = kind.from_pretrained(
        None,
        config=config,
        state_dict=weights,
        dtype=torch.float32,
        output_loading_info=True,
        **keywords,
    )
    network.name_or_path = ""  # As in one that is built again, or `save` would see an edit.
    return network, sorted(found["missing_keys"])


def _blocks(network: nn.Module) -> list[nn.Module]:
    """The layers of a transformer, or the blocks of all of a convolutional network's stages."""

    def size(module: nn.Module) -> int:
        return sum(weight.numel() for weight in module.parameters())

    lists = [each for each in network.modules() if isinstance(each, nn.ModuleList)]
    blocks: list[nn.Module] = []
    for stage in max(lists, key=size, default=[]):
        inner = getattr(stage, "layers", None) or getattr(stage, "blocks", None)
        blocks += [stage] if inner is None else list(inner)
    return blocks


@contextmanager
def _transformers(name: str) -> Iterator[None]:
    """The library, silenced, with its many kinds of failure turned into one."""
    try:
        transformers = import_module("transformers")
    except ImportError as error:
        raise TorchcapsError(
            f"a backbone needs the extra `backbones` ({error}): pip install transformers"
        ) from error
    logging = transformers.utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    if bars and not sys.stderr.isatty():
        logging.disable_progress_bar()
    logging.set_verbosity_error()  # It would list the classifier's weights, which are not wanted.
    try:
        yield
    except TorchcapsError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        raise TorchcapsError(
            f"cannot load the backbone {name}. It must be a folder, or a model on huggingface.co "
            f"that is cached or within reach, with weights in safetensors. {cause}"
        ) from error
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
