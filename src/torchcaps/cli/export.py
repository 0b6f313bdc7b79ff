"""`torchcaps export`."""

from pathlib import Path

from torchcaps.cli.terminal import show


def export(run: Path, /, *, out: Path) -> None:
    """Write a run's model as one ONNX file, checked in onnxruntime.

    Args:
        run: A run folder, or shipped weights such as ar-capsnet-small.mnist.
        out: The file to write, such as model.onnx.
    """
    from torchcaps.export import export_onnx

    difference = export_onnx(run, out)
    show(f"Wrote {out}; onnxruntime agrees with PyTorch to {difference:.1e}.")
