"""Layers that have a choice of back end."""

from torch import nn

from torchcaps.ops.backends import Backend, check_backend


class BackendLayer(nn.Module):
    """A layer whose `backend` attribute says which kernels it runs on."""

    def __init__(self, backend: Backend) -> None:
        super().__init__()
        check_backend(backend)
        self.backend: Backend = backend


def set_backend(module: nn.Module, backend: Backend) -> None:
    """Makes every torchcaps layer inside `module` run on `backend`. Weights are not touched.

    Examples:
        >>> from torchcaps import create_model
        >>> model = create_model("capsnet")
        >>> set_backend(model, "reference")
    """
    check_backend(backend)
    for layer in module.modules():
        if isinstance(layer, BackendLayer):
            layer.backend = backend
