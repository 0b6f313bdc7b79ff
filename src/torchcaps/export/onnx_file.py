"""Export to ONNX, checked in onnxruntime before anything is written."""

import copy
import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchcaps import files
from torchcaps.checkpoint import load
from torchcaps.checkpoint.record import record_text
from torchcaps.errors import TorchcapsError
from torchcaps.models import Classifier
from torchcaps.nn import set_backend

_TOLERANCE = 1e-4
_OPSET = 18
_MAX_BYTES = 2**31 - 2**20  # Protocol Buffers' limit, less room for the graph.


def export_onnx(run: Classifier | files.PathLike, out: files.PathLike) -> float:
    """Writes a model as one ONNX file, once onnxruntime has reproduced its outputs to 1e-4.

    The file takes `images`, float32 [batch, C, H, W] in 0..1, and gives `scores` [batch, J] and,
    for a capsule network, `capsules` [batch, J, D]. Its metadata holds the class names and the
    preprocessing as JSON. It needs the `onnx` extra.

    Args:
        run: A run folder, or a model from `create_model` or `load`, which is left unchanged.
        out: The file to write. An existing one is replaced only if its name ends in `.onnx`.

    Returns:
        The largest difference between onnxruntime's outputs and PyTorch's in the check.

    Raises:
        TorchcapsError: The extra is missing, the check failed or the file cannot be written.
            Whatever was at `out` is then untouched.

    Examples:
        >>> import tempfile
        >>> from torchcaps import create_model
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     export_onnx(create_model("capsnet"), f"{folder}/model.onnx") <= 1e-4
        True
    """
    path = Path(out)
    files.check_output(path, "an .onnx file", lambda file: file.suffix.lower() == ".onnx")
    _require_extra()
    source = _own_copy(run)
    metadata = _metadata(source)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        batches = _probes(source.config.input_shape)
        network = _Outputs(source).eval()
        expected = [network(images) for images in batches]
        if not all(value.isfinite().all() for outputs in expected for value in outputs.values()):
            raise TorchcapsError("the model's outputs are not finite, so it was not exported")
        content = _translate(network, batches[-1], list(expected[0]), metadata)
    difference = _check(content, batches, expected)
    with files.output(path) as temporary:
        temporary.write_bytes(content)
    return difference


class _Outputs(nn.Module):
    """A model with only the outputs that the file has."""

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        out = self.model(images)
        return {"scores": out.scores} | ({} if out.capsules is None else {"capsules": out.capsules})


def _require_extra() -> None:
    for package in ("onnx", "onnxscript", "onnxruntime"):
        try:
            import_module(package)
        except ImportError as error:
            raise TorchcapsError(
                f"export needs {package} ({error}): pip install onnx onnxscript onnxruntime"
            ) from error


def _own_copy(model: Classifier | files.PathLike) -> Classifier:
    """The model in float32 on the CPU, on the references: ONNX cannot hold the kernels."""
    if isinstance(model, str | os.PathLike):
        own = load(model)
    elif isinstance(model, Classifier):
        own = copy.deepcopy(model)
    else:
        raise TypeError(
            "model: expected a run folder or a model from create_model or load, not compiled or "
            f"wrapped, received {type(model).__name__}"
        )
    own.decoder = None
    set_backend(own, "reference")
    size = 4 * sum(tensor.numel() for tensor in own.state_dict().values())
    if size > _MAX_BYTES:
        raise TorchcapsError(f"the weights take {size / 2**30:.1f} GiB, and an ONNX file holds 2")
    return own.to("cpu", torch.float32)


def _metadata(model: Classifier) -> dict[str, str]:
    record = json.loads(record_text(model, {}))
    keys = ("class_names", "preprocessing", "multi_label", "model", "torchcaps_version")
    return {key: json.dumps(record[key]) for key in keys}


def _probes(shape: tuple[int, int, int]) -> list[Tensor]:
    """Batches of 1, 5 and 2 images: noise, smooth blobs, black and white."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.rand(3, *shape, generator=generator, dtype=torch.float32, device="cpu")
    coarse = torch.rand(3, shape[0], 7, 7, generator=generator, dtype=noise.dtype, device="cpu")
    blobs = F.interpolate((coarse > 0.7).float(), shape[1:], mode="bilinear")
    plain = torch.stack([torch.zeros_like(noise[0]), torch.ones_like(noise[0])])
    return list(torch.cat([blobs, plain, noise]).split([1, 5, 2]))


def _translate(
    network: nn.Module, example: Tensor, outputs: list[str], metadata: dict[str, str]
) -> bytes:
    with _quiet_exporter():
        program = torch.onnx.export(
            network,
            (example.clone(),),
            dynamo=True,
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            input_names=["images"],
            output_names=outputs,
            opset_version=_OPSET,
            verbose=False,
        )
    assert program is not None
    proto = program.model_proto
    graph = proto.graph
    # The exporter's notes include stack traces, and so the paths of the author's machine.
    parts: list[Any] = [proto, graph, *graph.node, *graph.input, *graph.output, *graph.value_info]
    for part in parts:
        part.ClearField("metadata_props")
    for key, value in metadata.items():
        proto.metadata_props.add(key=key, value=value)
    return proto.SerializeToString()


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Hides what the exporter says about torchvision and its own deprecations."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            warnings.simplefilter("ignore", DeprecationWarning)
            yield
    finally:
        logger.setLevel(level)


def _check(content: bytes, batches: list[Tensor], expected: list[dict[str, Tensor]]) -> float:
    """The largest difference between the file's outputs and the model's."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    try:
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        results = [session.run([*expected[0]], {"images": images.numpy()}) for images in batches]
    except Exception as error:  # onnxruntime's errors have no common base class.
        raise TorchcapsError(
            f"onnxruntime cannot run the exported model, so nothing was written: {error}"
        ) from error
    largest = 0.0
    for arrays, outputs in zip(results, expected, strict=True):
        for array, (name, value) in zip(arrays, outputs.items(), strict=True):
            alike = array.shape == value.shape
            difference = float(abs(array - value.numpy()).max()) if alike else float("inf")
            if not difference <= _TOLERANCE:
                raise TorchcapsError(
                    f"onnxruntime's {name} differ from PyTorch's by {difference:.1e}, more than "
                    f"{_TOLERANCE:.0e}, so nothing was written"
                )
            largest = max(largest, difference)
    return largest
