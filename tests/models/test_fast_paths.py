"""The whole networks on the kernels, against themselves on the reference."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.kernels import TOLERANCE, relative_error
from support.networks import narrow

from torchcaps import capsule_loss, create_model, nn
from torchcaps.data import load_data
from torchcaps.models import list_models

# Wide enough for the primary capsules to take the spectral form at a batch of 32.
WIDE = {
    "capsnet": {"stem_channels": 96, "channels": 12},
    "ar-capsnet": {},
    "ar-capsnet-small": {"stem_channels": 32},
    "capsnet-small": {"stem_channels": 16},
    "cnn-small": {"stem_channels": 16},
    "efficient-capsnet": {"stem_channels": 16},
    "capsule-head": {"stem_channels": 16},
    "pooled-head": {"stem_channels": 16},
    "cnn": {},
}
capsule_models = pytest.mark.parametrize("name", ["capsnet", "ar-capsnet"])


@pytest.fixture(scope="module")
def digits():
    split = load_data("mnist-sample").train
    chosen = torch.randperm(len(split), generator=torch.Generator().manual_seed(0))[:256]
    return list(zip(split.images(chosen).split(32), split.labels[chosen].split(32), strict=True))


def twins(model):
    slow = copy.deepcopy(model)
    nn.set_backend(model, "cpu")
    nn.set_backend(slow, "reference")
    return model, slow


def loss(model, images, labels, dtype=torch.float32):
    images = images.to(next(model.parameters()).dtype)
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        return capsule_loss(model(images, labels), images, labels)


def gradient(model, value):
    return torch.cat([grad.flatten() for grad in torch.autograd.grad(value, model.parameters())])


@pytest.mark.parametrize("dtype", TOLERANCE)
@capsule_models
def test_the_papers_networks_give_the_references_capsules(digits, name, dtype):
    fast, slow = twins(create_model(name).eval())
    images = digits[0][0][:16]
    with torch.no_grad():
        expected = slow(images).capsules
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            for count in (1, 16):
                capsules = fast(images[:count]).capsules
                assert capsules.dtype == torch.float32
                assert relative_error(capsules, expected[:count]) <= TOLERANCE[dtype]


@pytest.mark.parametrize("name", list_models())
def test_all_gradients_match_the_reference(digits, name):
    results = []
    fast, slow = twins(narrow(name, **WIDE.get(name, {})))
    for model in (fast, slow.double()):
        torch.manual_seed(1)
        results.append(gradient(model, loss(model, *digits[0])))
    assert relative_error(*results) <= 1e-5


@capsule_models
def test_training_follows_the_references_losses(digits, name):
    start = narrow(name, **WIDE.get(name, {}))

    def losses(backend, dtype):
        model, seen = copy.deepcopy(start), []
        nn.set_backend(model, backend)
        optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
        torch.manual_seed(1)
        for batch in digits * 2:
            optimizer.zero_grad()
            (value := loss(model, *batch, dtype)).backward()
            optimizer.step()
            seen.append(value.item())
        return seen

    expected = losses("reference", torch.float32)
    assert expected[-1] < 0.9 * expected[0]
    assert losses("cpu", torch.float32) == pytest.approx(expected, rel=1e-3)
    assert losses("cpu", torch.bfloat16) == pytest.approx(expected, rel=2e-2)


@capsule_models
def test_changed_weights_are_used_at_once(digits, name):
    fast, slow = twins(narrow(name, **WIDE.get(name, {})).eval())
    images = digits[0][0]
    before = fast(images).capsules
    for parameter in fast.parameters():
        parameter.data.mul_(1.2)  # This leaves the tensor's version counter as it was.
    changed = fast(images).capsules
    assert torch.equal(changed, copy.deepcopy(fast)(images).capsules)
    assert relative_error(changed, before) > 0.1
    fast.load_state_dict(slow.state_dict())
    assert torch.equal(fast(images).capsules, before)


@capsule_models
def test_two_forward_passes_and_two_threads_keep_apart(digits, name):
    model = narrow(name, **WIDE.get(name, {}), backend="cpu").eval()

    def alone(batch):
        return gradient(model, loss(model, *batch))

    expected = [alone(batch) for batch in digits[:2]]
    pending = [loss(model, *batch) for batch in digits[:2]]
    assert all(map(torch.equal, [gradient(model, value) for value in pending], expected))
    with ThreadPoolExecutor(2) as threads:
        errors = map(relative_error, threads.map(alone, digits[:2] * 3), expected * 3)
        assert all(error <= 1e-6 for error in errors)
