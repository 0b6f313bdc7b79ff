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
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from support.kernels import relative_error
from torch.utils._python_dispatch import TorchDispatchMode

from torchcaps import TorchcapsWarning, create_model, nn, ops
from torchcaps.ops import gpu, gpu_trial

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
    from triton.runtime.interpreter import InterpretedFunction

    call = InterpretedFunction.__call__

    # At each call of a helper, the interpreter slowly patches again what the launch has patched.
    def call_directly(self, *args, **kwargs):
        if self.fn.__module__.startswith("torchcaps."):
            return self.rewrite()(*args, **kwargs)
        return call(self, *args, **kwargs)

    InterpretedFunction.__call__ = call_directly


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


def under_autocast(function, *args, device, **kwargs):
    """The interpreter multiplies in full float32, so here it drops the bits that TF32 lacks."""
    if device != "cpu":
        with torch.autocast(device, torch.bfloat16):
            return function(*args, device=device, **kwargs)
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    exact = InterpreterBuilder.create_dot

    def dot(builder, a, b, total, precision, *rest):
        if precision.name == "TF32":
            a, b = (
                TensorHandle((x.data.view(np.int32) & -(2**13)).view(np.float32), x.dtype)
                for x in (a, b)
            )
        return exact(builder, a, b, total, precision, *rest)

    with mock.patch.object(InterpreterBuilder, "create_dot", dot), torch.autocast(device):
        return function(*args, device=device, **kwargs)


@contextmanager
def pretended_gpu(*, interpreter=False):
    """The CPU stands in for a GPU on which nothing has been checked. Yields the warnings."""
    pretence = {"_is_gpu": lambda device: True, "_unfit_gpu": lambda device: None}
    if not interpreter:
        pretence |= {"_broken_triton": lambda: None, "_interpreting": lambda: False}
    with (
        mock.patch.multiple(gpu, **pretence, _passed=set(), _faults={}),
        mock.patch("torchcaps.ops.dynamic.cpu_accepts", lambda *_: False),
        mock.patch("torchcaps.ops.attention.cpu_accepts", lambda *_: False),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", TorchcapsWarning)
        yield caught


def auto_with_real_kernels(op, *, interpreter=False, compiled=False):
    """Calls `op` with "auto" on three batches; a clock that stands still favours the kernels.

    Returns the warnings, the batch of each forward launch, the results' largest error, and whether
    the random state survived.
    """
    resolve, batches = gpu._resolve, []

    def launcher(name):
        def launch(x, *arguments):
            batches.extend([len(x)] * name.endswith("forward"))
            return resolve(name)(x, *arguments)

        return launch

    shape, weight = {"dynamic": ((2, 3), (2, 2, 3, 5)), "attention": ((1, 3, 4), (1, 3, 3, 4))}[op]
    plain, weight = getattr(ops, f"{op}_routing"), torch.randn(weight, requires_grad=True)
    route = (
        torch.compile(plain, backend="eager", fullgraph=True, dynamic=True) if compiled else plain
    )
    inputs, state = [torch.randn(B, *shape) for B in (6, 7, 8)], torch.get_rng_state()
    with (
        pretended_gpu(interpreter=interpreter) as caught,
        mock.patch.multiple(gpu, _resolve=launcher, _USUAL_BATCH=6),
        mock.patch.object(gpu_trial, "_SAMPLES", 2),
        torch._dynamo.config.patch(error_on_recompile=True),
    ):
        results = [route(x, weight) for x in inputs]
    expected = [plain(x, weight, backend="reference") for x in inputs]
    return {
        "warnings": [str(warning.message) for warning in caught],
        "batches": batches,
        "error": max(map(error, results, expected)),
        "same_random_state": torch.equal(state, torch.get_rng_state()),
    }


@contextmanager
def _without_a_card(capability):
    """Triton builds for this card, and the kernels take the CPU's tensors."""
    import triton
    from triton.backends.compiler import GPUTarget

    # Triton keeps one target for each device index.
    driver = mock.Mock()
    driver.get_current_device.return_value = capability
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(driver)
    with pretended_gpu():
        yield triton


@contextmanager
def _launch_keys():
    """Yields the name and the key of the binary that each launch asks for. None is compiled."""
    launches = []

    def record(*, key, fn, **_):
        launches.append((fn.name, key))
        return True

    # No other test builds for this card, so that Triton's cache is empty.
    with _without_a_card(89) as triton, triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = record
        yield launches


def binaries_of_a_run(name, **options):
    """For a first step of training, and then with everything else that a run does."""
    model = create_model(name, (1, 28, 28), 10, backend="triton", decoder=False, **options)

    def call(batch, *, training=False, autocast=True):
        with torch.set_grad_enabled(training), torch.autocast("cpu", enabled=autocast):
            scores = model.train(training)(torch.rand(batch, 1, 28, 28)).scores
        if training:
            scores.sum().backward()

    with _launch_keys() as launches:
        call(128, training=True)
        first = len(set(launches))
        call(127, training=True)
        for batch in (128, 44, 1):
            call(batch)
        trained = len(set(launches))
        call(16, autocast=False)
    return {"first step": first, "training": trained, "with float32 scores": len(set(launches))}


def binaries_checked_and_used(op, sizes, autocast, **options):
    """The check fails, as nothing runs, but only once it has asked for all its binaries."""

    def binaries(backend, batch, offset=0):
        shapes = (batch, *sizes[0]), *sizes[1:]
        inputs = [torch.zeros(np.prod(shape) + offset)[offset:].view(shape) for shape in shapes]
        with _launch_keys() as launches:
            _both_passes(op, inputs, autocast, **options, backend=backend)
        return set(launches)

    used = binaries("triton", 127) | binaries("triton", 16) | binaries("triton", 1, offset=1)
    return binaries("auto", 2), used


def _both_passes(op, inputs, autocast, **options):
    inputs = [tensor.requires_grad_() for tensor in inputs]
    options |= {"bias": inputs[2]} if len(inputs) == 3 else {}
    with torch.autocast("cpu", enabled=autocast):
        out = getattr(ops, f"{op}_routing")(*inputs[:2], **options)
    out = out if torch.is_tensor(out) else out[0]
    torch.autograd.grad(out, inputs, torch.empty(out.shape))


def launches_of_both_passes(op, sizes):
    """The kernels, and the operators of torch's that write values."""
    resolve, others = gpu._resolve, []

    class Recorder(TorchDispatchMode):
        _should_skip_dynamo = classmethod(lambda _: False)  # Saves importing it.

        def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
            name = operation.overloadpacket.__name__
            result = operation(*arguments, **keywords or {})
            # `_prepare` fills every new buffer.
            if re.search("empty|triton|fill_", name) or not torch.is_tensor(result):
                return result
            is_view = operation.is_view and torch._C._is_alias_of(result, arguments[0])
            if result.numel() and not is_view:
                others.append(name)
            return result

    # A mode does not reach into an operator by itself.
    def launcher(name):
        def launch(*arguments):
            with Recorder():
                return resolve(name)(*arguments)

        return launch

    inputs = [torch.empty(shape) for shape in sizes]
    with _launch_keys() as launches, mock.patch.object(gpu, "_resolve", launcher), Recorder():
        _both_passes(op, inputs, False, backend="triton")
    return [name for name, _ in launches], others


def compile_ahead(capability, op, sizes, *, autocast=False, **options):
    """Compiles every kernel that a forward and backward pass would launch, and launches none."""
    built = {}

    def build(kernel, *args, grid, warmup, **kwargs):
        binary = run(kernel, *args, grid=grid, warmup=True, **kwargs)
        ptx, layouts = binary.asm["ptx"], binary.asm["ttgir"]
        orders = dict(re.findall(r"(#shared\d*) = .*order = \[(\d), ", layouts))
        right = re.findall(r"local_load .*?, (#shared\d*), .*opIdx = 1", layouts)
        built[binary.hash] = {
            "name": binary.name,
            "programs": grid[0],
            "shared_bytes": binary.metadata.shared,
            "asks_for_fusion": kwargs.get("enable_fp_fusion"),
            "is_binary": binary.asm["cubin"].startswith(b"\x7fELF"),
            "target": int(re.search(r"\.target sm_(\d+)", ptx)[1]),
            "atomics": re.findall(r"\b(?:atom|red)\.", ptx),
            "products": binary.asm["ttir"].count("tt.dot "),
            "tensor_cores": bool(re.search(r"\bw?g?mma\.", ptx)),
            "fastest_axes_of_right_factors": {int(orders.get(name, -1)) for name in right},
            "narrow_products": re.findall(r"arith\.muli .*i32>? ", binary.asm["ttir"]),
        }

    with _without_a_card(capability) as triton:
        run, inputs = triton.JITFunction.run, [torch.empty(shape) for shape in sizes]
        with mock.patch.object(triton.JITFunction, "run", build):
            _both_passes(op, inputs, autocast, **options, backend="triton")
    return list(built.values())


def with_few_programs(function, *args, **kwargs):
    """Runs `function` as if five programs filled a GPU, so that small sums are cut like large."""
    with mock.patch("torchcaps.ops.dynamic.triton_tiles._ENOUGH_PROGRAMS", 5):
        return function(*args, **kwargs)


def with_short_parts(function, *args, **kwargs):
    """Runs `function` as if a first sum of a few tiles were a long one."""
    with mock.patch.multiple("torchcaps.ops.dynamic.triton_launch", _FEW_PARTS=1, _LONGEST_PART=1):
        return function(*args, **kwargs)
