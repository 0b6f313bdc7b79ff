"""What a backbone's own image processor does to the values of pixels."""

import json
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from torchcaps.messages import warn
from torchcaps.models.backbone_files import BackboneFiles

_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


def describe_pixels(files: BackboneFiles, config: Any) -> dict[str, Any]:
    """Whether channels are reversed, and then the mean and deviation for pixels in 0..1.

    They are measured on plain colours, since each kind of processor reads its settings in its own
    way: MobileViT's ignores the mean, and EfficientNet's divides by the deviation twice.
    """
    settings = files.settings("preprocessor_config.json")
    settings = settings or files.settings("processor_config.json").get("image_processor", {})
    if not settings:
        warn(
            f"{files.name} has no preprocessor_config.json, so ImageNet's normalisation is assumed"
        )
    count = getattr(config, "num_channels", 3)
    colours = 255 * np.eye(count + 1, count, k=-1, dtype=np.uint8)  # Black, then each primary.
    images = [np.tile(colour, (32, 32, 1)) for colour in colours]
    processor = _processor(settings or _IMAGENET, config)
    pixels = np.stack(processor(images, input_data_format="channels_last")["pixel_values"])
    centres = pixels[:, :, pixels.shape[2] // 2, pixels.shape[3] // 2].astype(float)
    black, gains = centres[0], centres[1:] - centres[0]
    deviation = 1 / gains.sum(0)
    return {
        "bgr": bool(gains[0, 0] == 0),
        "image_mean": _rounded(-black * deviation),
        "image_std": _rounded(deviation),
    }


def _processor(settings: Mapping[str, Any], config: Any) -> Any:
    transformers = import_module("transformers")
    settings = {key: value for key, value in settings.items() if key != "auto_map"}
    # The plain one stands in for a processor that needs torchvision or code of its own.
    with tempfile.TemporaryDirectory() as folder, suppress(ImportError, ValueError):
        Path(folder, "preprocessor_config.json").write_text(json.dumps(settings), encoding="utf-8")
        own = transformers.AutoImageProcessor.from_pretrained
        return own(folder, config=config, trust_remote_code=False)
    return transformers.ViTImageProcessor.from_dict(_IMAGENET | settings | {"do_resize": False})


def _rounded(values: np.ndarray) -> list[float]:
    """Without the error of the processor's float32."""
    return [float(f"{value:.6g}") for value in values]
