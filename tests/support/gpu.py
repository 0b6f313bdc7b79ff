"""Work for the Triton tests.

Triton chooses between its compiler and its interpreter when it is imported, so without a GPU
these functions run in a second process, and return plain values for the tests to judge.
"""

import multiprocessing
import os
import re
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from support.kernels import relative_error

from torchcaps import TorchcapsWarning, create_model, nn, ops
from torchcaps.ops import gpu

ORACLE = Path(__file__).parents[1] / "oracle"


@contextmanager
def triton_process(*, interpret, cache):
    """Yields `run(function, *arguments)`, which calls the function in one lasting process."""
    environment = {"TRITON_INTERPRET": str(int(interpret)), "TRITON_CACHE_DIR": str(cache)}
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, _prepare, (environment,)) as pool:
        yield lambda function, *args, **kwargs: pool.submit(function, *args, **kwargs).result()


def _prepare(environment):
    assert "triton" not in sys.modules
    os.environ.update(environment)
    torch.set_num_threads(1)
    new_empty = torch.Tensor.new_empty

    # A value that a kernel should have written, or reads before it is written, then shows.
    def poisoned(self, *args, **kwargs):
        fresh = new_empty(self, *args, **kwargs)
        return fresh.fill_(torch.nan) if type(fresh) is torch.Tensor else fresh

    torch.Tensor.new_empty = poisoned


def error(result, expected):
    return relative_error(result.cpu(), expected.cpu())


def _results(function, inputs):
    """Every output, and every gradient of one fixed weighted sum of them."""
    inputs = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}
    outputs = function(**inputs)
    outputs = (outputs,) if isinstance(outputs, torch.Tensor) else outputs
    draws = torch.Generator().manual_seed(1)
    sum((out * torch.randn(out.shape, generator=draws).to(out)).sum() for out in outputs).backward()
    named = dict(zip(("out", "couplings"), outputs, strict=False))
    return named | {f"grad_{name}": tensor.grad for name, tensor in inputs.items()}


def _against_reference(op, inputs, device, wrap=lambda function: function, **options):
    def on(backend, device):
        moved = {k: v.to(device) if torch.is_tensor(v) else v for k, v in options.items()}
        return lambda **tensors: op(**tensors, **moved, backend=backend)

    results = _results(wrap(on("triton", device)), {k: v.to(device) for k, v in inputs.items()})
    expected = _results(on("reference", "cpu"), {k: v.double() for k, v in inputs.items()})
    return {name: error(results[name], value) for name, value in expected.items()}


def _compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def dynamic_errors(sizes, *, bias=False, mask=False, scale=1.0, compiled=False, device, **options):
    B, I, T, J, K, D = sizes
    torch.manual_seed(0)
    # Transposed, so that no input is contiguous.
    inputs = {
        "u": torch.randn(B, K, I).mT * (scale / K**0.5),
        "weight": torch.randn(T, J, D, K).mT * (J / max(I * D, 1) ** 0.5),
    }
    if bias:
        inputs["bias"] = torch.randn(D, J).mT / D**0.5
    if mask:
        options["mask"] = torch.arange(I) < torch.arange(B).unsqueeze(1) * 2
        inputs["u"][~options["mask"]] = torch.nan
    if compiled:
        options["wrap"] = _compiled
    return _against_reference(ops.dynamic_routing, inputs, device, **options)


def attention_errors(sizes, *, scale=1.0, compiled=False, device, **options):
    *leading, N, M, D = sizes
    torch.manual_seed(0)
    inputs = {
        "votes": torch.randn(*leading, M, N, D).transpose(-3, -2),
        "weight": torch.randn(N, M, D, M).mT * (scale / (M * D) ** 0.5),
    }
    if compiled:
        options["wrap"] = _compiled
    return _against_reference(ops.attention_routing, inputs, device, **options)


def oracle_errors(name, *, device):
    with np.load(ORACLE / f"{name}.npz") as file:
        arrays = {key: torch.from_numpy(file[key]).to(device) for key in file}
    names = [key[5:] for key in arrays if key.startswith("grad_") and key != "grad_out"]
    inputs = {key: arrays[key].requires_grad_() for key in names}
    with torch.backends.cudnn.flags(enabled=False):  # cuDNN would round the transform to TF32.
        if name.startswith("dynamic"):
            options = {"iterations": int(arrays["iterations"]), "leaky": bool(arrays["leaky"])}
            out = ops.dynamic_routing(**inputs, **options, backend="triton")
        else:
            out = _attention_layer(inputs, int(arrays["stride"]), whole=arrays["out"].dim() == 3)
        out.backward(arrays["grad_out"])
    errors = {key: error(tensor.grad, arrays[f"grad_{key}"]) for key, tensor in inputs.items()}
    return errors | {"out": error(out, arrays["out"])}


def _attention_layer(inputs, stride, *, whole):
    M, N, D, K, *kernel = inputs["transform_weight"].shape
    window = {"kernel_size": kernel, "stride": stride, "padding": "valid" if whole else "same"}
    layer = nn.ConvAttentionCapsules(M, K, N, D, **window, backend="triton")
    weights = {k.replace("activation_", "activation."): v for k, v in inputs.items() if k != "u"}
    out = torch.func.functional_call(layer, weights, inputs["u"].permute(0, 3, 4, 1, 2))
    return out.flatten(1, 3) if whole else out.permute(0, 3, 4, 1, 2)


def saved_for_backward(sizes, *, device):
    """How many values dynamic routing keeps for its backward pass, besides its inputs."""
    B, I, T, J, K, D = sizes
    u, weight = torch.rand(B, I, K, device=device), torch.rand(T, J, K, D, device=device)
    counts = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: counts.append(t.numel()), id):
        ops.dynamic_routing(u, weight.requires_grad_(), backend="triton")
    return sum(counts) - u.numel() - weight.numel()


def training_losses(backend, *, device):
    torch.manual_seed(0)
    options = {"stem_channels": 2, "channels": 1, "primary_size": 4, "decoder": False}
    model = create_model("capsnet", (1, 24, 24), 2, backend=backend, **options).to(device)
    images, labels = torch.rand(4, 1, 24, 24).to(device), (torch.arange(4) % 2).to(device)
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.002), []
    for _ in range(3):
        optimizer.zero_grad()
        loss = ops.margin_loss(model(images).scores, labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def second_derivative(*, device):
    votes = torch.rand(1, 2, 2, device=device, requires_grad=True)
    out = ops.attention_routing(votes, torch.rand(1, 2, 2, 2, device=device), backend="triton")
    torch.autograd.grad(out.sum(), votes, create_graph=True)


def auto_on_a_pretended_gpu(op, fault=None, *, interpreter=False, compiled=False):
    """Calls `op` twice with "auto", the CPU standing in for a GPU and the kernel made faulty.

    Returns the warnings, the kernel's forward launches, the results' largest error, and whether
    the random state survived.
    """
    launcher = sys.modules[gpu._resolve(f"torchcaps.ops.{op}.triton_launch:forward").__module__]
    launches = []

    def forward(*arguments):
        launches.append(arguments[0].shape)
        if fault == "crash":
            raise RuntimeError("no C compiler")
        return launcher.forward(*arguments)

    def backward(*arguments):
        first, second, *rest = launcher.backward(*arguments)
        return first, second * {"wrong": 1.001, "nan": torch.nan, None: 1}[fault], *rest

    shapes = {"dynamic": [(2, 4, 3), (4, 2, 3, 5)], "attention": [(2, 2, 3, 4), (2, 3, 3, 4)]}
    route, inputs = getattr(ops, f"{op}_routing"), [torch.randn(shape) for shape in shapes[op]]
    pretence = {
        "_is_gpu": lambda device: True,
        "_unfit_gpu": lambda device: None,
        "_verdicts": {},
        "_resolve": lambda name: forward if name.endswith("forward") else backward,
    }
    if not interpreter:
        pretence |= {"_broken_triton": lambda: None, "_interpreting": lambda: False}
    state = torch.get_rng_state()
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(gpu, **pretence))
        stack.enter_context(mock.patch(f"torchcaps.ops.{op}.cpu_accepts", lambda *_: False))
        stack.enter_context(torch.inference_mode())
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", TorchcapsWarning)
        results = [(_compiled(route) if compiled else route)(*inputs) for _ in range(2)]
    return {
        "warnings": [(warning.category, str(warning.message)) for warning in caught],
        "launches": len(launches),
        "error": max(error(result, route(*inputs, backend="reference")) for result in results),
        "same_random_state": torch.equal(state, torch.get_rng_state()),
    }


def compile_ahead(capability, op, sizes, **options):
    """Compiles every kernel that a forward and backward pass would launch, and launches none."""
    import triton
    from triton.backends.compiler import GPUTarget

    # Triton keeps one target for each device index.
    driver = mock.Mock()
    driver.get_current_device.return_value = capability
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(driver)
    run, built = triton.JITFunction.run, {}

    def build(kernel, *args, grid, warmup, **kwargs):
        binary = run(kernel, *args, grid=grid, warmup=True, **kwargs)
        built[binary.hash] = {
            "name": binary.name,
            "programs": grid[0],
            "shared_bytes": binary.metadata.shared,
            "asks_for_fusion": kwargs.get("enable_fp_fusion"),
            "is_binary": binary.asm["cubin"].startswith(b"\x7fELF"),
            "target": int(re.search(r"\.target sm_(\d+)", binary.asm["ptx"])[1]),
            "atomics_or_tensor_cores": re.findall(r"\b(?:atom|red|w?g?mma)\.", binary.asm["ptx"]),
            "narrow_products": re.findall(r"arith\.muli .*i32>? ", binary.asm["ttir"]),
        }

    with (
        mock.patch.object(triton.JITFunction, "run", build),
        mock.patch.object(gpu, "_unsupported_device_reason", return_value=None),
    ):
        inputs = [torch.empty(shape, requires_grad=True) for shape in sizes]
        options |= {"bias": inputs.pop()} if len(inputs) == 3 else {}
        out = getattr(ops, f"{op}_routing")(*inputs, **options, backend="triton")
        (out if torch.is_tensor(out) else out[0]).sum().backward()
    return list(built.values())


def with_few_programs(function, *args, **kwargs):
    """Runs `function` as if five programs filled a GPU, so that small sums are cut like large."""
    with mock.patch("torchcaps.ops.dynamic.triton_tiles._ENOUGH_PROGRAMS", 5):
        return function(*args, **kwargs)
