"""Models as files that run without PyTorch."""

from torchcaps.export.onnx_file import export_onnx

__all__ = ["export_onnx"]
