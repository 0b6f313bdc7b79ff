"""Device placement, without a GPU: training, scoring and the analyses run on the meta device."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.devices import META, Accelerator
from support.runs import MODELS, TINY, before_step, train_tiny

from torchcaps import TorchcapsError, analysis, create_model
from torchcaps.data import load_data
from torchcaps.devices import to_device
from torchcaps.inference.precision import choose_precision
from torchcaps.training import distributed, evaluate, optimization, predict
from torchcaps.training.batches import Batches, fits_on
from torchcaps.training.distributed import Processes, process_group
from torchcaps.training.learner import Learner
from torchcaps.training.recipe import Augmentation, Recipe
from torchcaps.training.validation import validate

SHAPE = (3, 45, 37)  # Too large for the decoder, and no multiple of what it draws.


@pytest.fixture(scope="module")
def data():
    return load_data((torch.rand(6, *SHAPE), torch.arange(6) % 2)).with_validation(0.3, seed=0)


def on_device(name, **options):
    return create_model(name, SHAPE, 2, **TINY[name] | options).to(META)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda x: torch.where(torch.ones(5, dtype=torch.bool), x, x), "two devices"),
        (lambda x: x.double(), "float64"),
        (lambda x: F.adaptive_avg_pool2d(x, 2), "do not divide"),
        (lambda x: F.grid_sample(x, x[..., :2], "bilinear", "border", False), "no such mode"),
    ],
)
def test_the_stand_in_refuses_what_real_devices_do(fault, message):
    with Accelerator(), pytest.raises(AssertionError, match=message):
        fault(torch.empty(1, 1, 5, 5, device=META))


@pytest.mark.parametrize("name", MODELS)
def test_training(name, data):
    changes = Augmentation(shift=1, rotation=5, elastic=1, flip=True, gain=0.1, noise=0.1)
    recipe, processes = (
        Recipe(
            augmentation=changes, optimizer="muon", average=0.9, clip_norm=1, batch_norm="measured"
        ),
        Processes(META),
    )
    learner = Learner(on_device(name), recipe, 0, "float32", processes)
    with Accelerator() as device:  # A step reads nothing back.
        for batch in Batches(data.train, recipe, 0, processes).rest_of_epoch(0):
            assert learner.step(batch, 0, 1e-3).is_meta
            learner.measure_statistics([batch])
    with Accelerator(readable=True):
        assert validate(learner, data).figures["validation_count"] == 2
    assert device.calls > 100


def test_evaluation_and_prediction(data):
    model = on_device("capsule-head")
    with Accelerator(readable=True):
        assert evaluate(model, data, split="all", progress=False)["count"] == 6
        assert len(predict(model, list(data.train.images(slice(2))), capsules=True)) == 2


@pytest.mark.parametrize("name", ["capsnet", "ar-capsnet"])
def test_the_analyses(name, data):
    model, images, labels = on_device(name), data.train.images(slice(2)), data.train.labels[:2]
    amounts = {"rotation": [10], "shift": [0.1], "noise": [0.1]}
    with Accelerator(readable=True):
        assert analysis.find_mistakes(model, images, labels).scores.shape == (2, 2)
        assert analysis.measure_robustness(model, images, labels, amounts=amounts).count == 2
        assert analysis.measure_equivariance(model, images, labels).ratios.shape == (2, 6)
        assert analysis.reconstruct(model, images).errors.shape == (2,)
        assert analysis.perturb(model, images[0], 0).label == 0
        assert analysis.trace_routing(model, images).scores.shape == (2, 2)
        assert len(analysis.evidence(model, images)) == 2


@pytest.fixture
def two_processes_with_cards(monkeypatch):
    """The calls that a process makes of torch.distributed, where torch says it has two cards."""
    calls = []
    for name, value in {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(distributed, "choose_device", lambda name: torch.device(name))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    monkeypatch.setattr(torch.accelerator, "device_index", lambda _: torch.no_grad())
    monkeypatch.setattr(dist, "init_process_group", lambda backend, timeout: calls.append(backend))
    monkeypatch.setattr(dist, "destroy_process_group", lambda: calls.append("destroy"))
    monkeypatch.setattr(dist, "get_rank", lambda: 0)
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    return calls


@pytest.mark.parametrize(("has_nccl", "calls"), [(True, ["nccl"]), (False, ["gloo", "destroy"])])
def test_an_error_never_waits_for_nccl(has_nccl, calls, two_processes_with_cards, monkeypatch):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: has_nccl)
    with pytest.raises(ZeroDivisionError), process_group("cuda"):
        raise ZeroDivisionError
    assert two_processes_with_cards == calls


def test_too_few_cards_are_named(two_processes_with_cards, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    with pytest.raises(TorchcapsError, match="--nproc-per-node 1"), process_group("cuda"):
        pass


def test_a_process_may_keep_the_others_waiting_for_hours(two_processes_with_cards, monkeypatch):
    waits = []
    monkeypatch.setattr(dist, "init_process_group", lambda _, timeout: waits.append(timeout))
    with process_group("cuda"):
        assert waits[0] > timedelta(hours=12)


def test_an_expanded_tensor_can_be_pinned(monkeypatch):
    def pin_memory(tensor):  # As ATen's does.
        return torch.empty_strided(tensor.shape, tensor.stride()).copy_(tensor)

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, *_, **__: tensor)
    grey = torch.rand(2, 1, 4, 4).expand(-1, 3, -1, -1)
    assert torch.equal(to_device(grey, torch.device("cuda")), grey)


def test_images_stay_on_apples_gpu_if_they_fit(monkeypatch):
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 500)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 100)
    assert [fits_on(torch.device("mps"), size) for size in (100, 101)] == [True, False]


@pytest.mark.parametrize(
    ("name", "capability", "precision"),
    [
        ("NVIDIA GeForce GTX 1080 Ti", (6, 1), "float32"),
        ("Tesla P100-PCIE-16GB", (6, 0), "float32"),
        ("NVIDIA GeForce GTX 1660 SUPER", (7, 5), "float32"),
        ("Quadro T1000", (7, 5), "float32"),
        ("NVIDIA GeForce MX450", (7, 5), "float32"),
        ("Tesla T4", (7, 5), "float16"),
        ("Tesla V100-SXM2-16GB", (7, 0), "float16"),
        ("NVIDIA A100-SXM4-40GB", (8, 0), "bfloat16"),
    ],
)
def test_auto_takes_float16_only_with_tensor_cores(name, capability, precision, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    assert choose_precision("auto", torch.device("cuda")) == precision


@pytest.mark.parametrize(
    ("version", "scaled", "fused"),
    [("2.12.1", True, False), ("2.12.1", False, True), ("2.13.0", True, True)],
)
def test_adam_is_fused_on_apples_gpu_unless_it_would_ignore_the_scaler(
    version, scaled, fused, monkeypatch
):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(version))
    assert optimization._can_fuse(torch.device("mps"), scaled) == fused


@pytest.mark.parametrize("benchmark", [False, True])
def test_cudnn_repeats_itself_unless_it_is_to_benchmark(benchmark, tmp_path, monkeypatch):
    cudnn, seen = torch.backends.cudnn, []
    monkeypatch.setattr(cudnn, "benchmark", benchmark)
    before_step(monkeypatch.setattr, 1, lambda _: seen.append(cudnn.deterministic))
    train_tiny(tmp_path, epochs=1)
    assert seen == [not benchmark] and not cudnn.deterministic
