"""The meta device as a stand-in for a GPU: it has no values, and refuses what real ones refuse."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

META = torch.device("meta")
aten = torch.ops.aten

_TRANSFERS = {aten._to_copy, aten.copy_, aten.to, aten._local_scalar_dense}
# CUDA takes indices from the host, though no values.
_INDEXING = {aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_}
_POOLS = {aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d, aten.adaptive_avg_pool2d}
_BORDER, _BICUBIC = 1, 2


class Accelerator(TorchDispatchMode):
    """Rejects mixed devices, as CUDA does, and the types and operations that Apple's GPUs lack.

    With `readable`, a copy to the host gives ones, so that code which reads its results goes on.
    """

    def __init__(self, *, readable=False):
        super().__init__()
        self.readable, self.calls = readable, 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        keywords, kind = keywords or {}, operation.overloadpacket
        tensors = [t for t in tree_leaves((arguments, keywords)) if isinstance(t, torch.Tensor)]
        if any(tensor.is_meta for tensor in tensors):
            self.calls += 1
            self._check(kind, arguments, tensors)
            if self.readable and kind is aten._local_scalar_dense:
                return torch.ones((), dtype=tensors[0].dtype, device="cpu").item()
            if self.readable and kind is aten._to_copy and str(keywords.get("device")) == "cpu":
                dtype = keywords.get("dtype") or tensors[0].dtype
                return torch.ones(tensors[0].shape, dtype=dtype, device="cpu")
        result = operation(*arguments, **keywords)
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                assert tensor.dtype != torch.float64, f"{operation}: float64 on the device"
        return result

    @staticmethod
    def _check(kind, arguments, tensors):
        on_host = [tensor for tensor in tensors if not tensor.is_meta and tensor.dim()]
        if kind in _INDEXING:
            on_host = [t for t in on_host if t is arguments[0] or t.is_floating_point()]
        assert kind in _TRANSFERS or not on_host, f"{kind}: tensors on two devices"
        if kind in _POOLS:
            sizes = zip(arguments[0].shape[-len(arguments[1]) :], arguments[1], strict=True)
            assert not any(old % new for old, new in sizes), f"{kind}: sizes that do not divide"
        if kind in (aten.grid_sampler_2d, aten.grid_sampler_3d):
            assert arguments[2] != _BICUBIC and arguments[3] != _BORDER, f"{kind}: no such mode"
