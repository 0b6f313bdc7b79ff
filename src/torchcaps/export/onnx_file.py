"""Export to ONNX, checked in onnxruntime before anything is written."""

import copy
import io
import json
import logging
import os
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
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
_METADATA = (
    "class_names",
    "preprocessing",
    "multi_label",
    "familiarity_threshold",
    "model",
    "torchcaps_version",
)


def export_onnx(run: Classifier | files.PathLike, out: files.PathLike) -> float:
    """Writes a model as one ONNX file, once onnxruntime has reproduced its outputs to 1e-4.

    The file takes `images`, a float32 batch as the model's preprocessing gives it, and gives
    `scores` [batch, J]; for a capsule network `capsules` [batch, J, D]; and `familiarity` [batch]
    if that is not just the highest score. Its metadata holds the class names, the preprocessing
    and the threshold of familiarity as JSON. It needs the `onnx` extra.

    Args:
        run: A run folder, or a model from `create_model` or `load`, which is left unchanged.
        out: The file to write. An existing one is replaced only if its name ends in `.onnx`.

    Returns:
        The largest difference between onnxruntime's outputs and PyTorch's in the check.

    Raises:
        TorchcapsError: The extra is missing, ONNX cannot express the model, the check failed or
            the file cannot be written. Whatever was at `out` is then untouched.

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
        outputs = {name: getattr(out, name) for name in ("scores", "capsules", "familiarity")}
        return {name: value for name, value in outputs.items() if value is not None}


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
    return {key: json.dumps(record[key]) for key in _METADATA}


def _probes(shape: tuple[int, ...]) -> list[Tensor]:
    """Batches of 1, 5 and 2 inputs: noise, smooth blobs, black and white."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.rand(3, *shape, generator=generator, dtype=torch.float32, device="cpu")
    dims = len(shape) - 1
    size = (3, shape[0], *[7] * dims)
    coarse = torch.rand(size, generator=generator, dtype=noise.dtype, device="cpu")
    mode = ("linear", "bilinear", "trilinear")[dims - 1]
    blobs = F.interpolate((coarse > 0.7).float(), shape[1:], mode=mode)
    plain = torch.stack([torch.zeros_like(noise[0]), torch.ones_like(noise[0])])
    inputs = torch.cat([blobs, plain, noise])
    if dims == 1:  # Signals are standardised, and so have both signs.
        inputs = 4 * inputs - 2
    return list(inputs.split([1, 5, 2]))


def _translate(
    network: nn.Module, example: Tensor, outputs: list[str], metadata: dict[str, str]
) -> bytes:
    try:
        with _quiet_exporter():
            program = torch.onnx.export(
                network,
                (example.clone(),),
                dynamo=True,
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                input_names=["images"],
                output_names=outputs,
                opset_version=_OPSET,
                optimize=False,
                verbose=False,
            )
            assert program is not None
            _simplify(program.model)
    except torch.onnx.OnnxExporterError as error:
        raise TorchcapsError(
            f"PyTorch cannot translate this model to ONNX, so nothing was written: {_cause(error)}"
        ) from error
    proto = program.model_proto
    graph = proto.graph
    # The exporter's notes include stack traces, and so the paths of the author's machine.
    values = [*graph.input, *graph.output, *graph.value_info, *graph.initializer]
    parts: list[Any] = [proto, graph, *graph.node, *values]
    for part in parts:
        part.ClearField("metadata_props")
    for key, value in metadata.items():
        proto.metadata_props.add(key=key, value=value)
    return proto.SerializeToString()


def _simplify(model: Any) -> None:
    from onnx_ir.passes.common import LiftConstantsToInitializersPass
    from onnxscript import optimizer, rewriter

    # Not the whole optimizer, which takes an epsilon below 1e-8 for zero and drops it.
    optimizer.inline(model)
    optimizer.fold_constants(model, onnx_shape_inference=True)
    # OpenCV crashes on the exporter's order of GELU's factors.
    gelu = rewriter.pattern.RewriteRule(
        lambda op, x, half, y, one: op.Mul(x, op.Mul(half, op.Add(op.Erf(y), one))),
        lambda op, x, half, y, one: op.Mul(op.Mul(half, x), op.Add(op.Erf(y), one)),
    )
    gelu.apply_to_model(model)
    optimizer.remove_unused_nodes(model)
    # OpenCV gives a Constant node's list of integers another type than a shape's.
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)


def _cause(error: BaseException) -> str:
    """The first error's first line, out of the exporter's pages of advice."""
    while error.__cause__ is not None:
        error = error.__cause__
    line = str(error).strip().partition("\n")[0][:200]
    if "DataDependent" in type(error).__name__:
        line = "its code branches on a tensor's values, which torch.where or torch.cond can replace"
    frames = traceback.extract_tb(error.__traceback__)
    libraries = tuple(str(Path(str(each.__file__)).parent) + os.sep for each in (torch, files))
    own = [f for f in frames if f.name == "forward" and not f.filename.startswith(libraries)]
    return line + "".join(f" ({frame.filename}, line {frame.lineno})" for frame in own[-1:])


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Hides the exporter's notes on torchvision, its deprecations and its half-made graphs."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore", FutureWarning)
            warnings.simplefilter("ignore", DeprecationWarning)
            yield
    finally:
        logging.disable(before)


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
            # Unlike scores and capsules, a distance has no bound, so its error is relative.
            unit = value.abs().clamp(min=1).numpy() if name == "familiarity" else 1
            difference = float((abs(array - value.numpy()) / unit).max()) if alike else float("inf")
            if not difference <= _TOLERANCE:
                raise TorchcapsError(
                    f"onnxruntime's {name} differ from PyTorch's by {difference:.1e}, more than "
                    f"{_TOLERANCE:.0e}, so nothing was written"
                )
            largest = max(largest, difference)
    return largest
