import pytest
import torch
from torch.testing import assert_close

from torchcaps import create_model, nn, ops
from torchcaps.nn.former import former_defaults


@pytest.fixture
def head():
    return nn.CapsuleHead(6, 3, channels=2)


def test_the_default_is_that_of_capsule_head_unless_it_is_to_iterate(head):
    assert head.routing.name == create_model("capsule-head").classes.routing.name
    assert nn.CapsuleHead(6, 3, iterations=2).routing.name == "dynamic"


def test_the_formula_of_stored_runs():
    with former_defaults(True):
        head = nn.CapsuleHead(6, 3, channels=2)
    features = torch.randn(1, 5, 6)
    x = features / features.square().mean().sqrt()
    u = ops.squash(head.primary(x).view(1, 5 * 2, 8))
    assert_close(head(features), ops.dynamic_routing(head.gain * u / 5, head.weight))


def test_every_layout_gives_the_same_capsules(head):
    sequence = torch.randn(2, 12, 6)
    expected = head(sequence)
    assert expected.shape == (2, 3, 16)
    assert_close(head(sequence.mT.reshape(2, 6, 3, 4)), expected)
    assert_close(head(sequence.mT.reshape(2, 6, 2, 3, 2)), expected)
    assert_close(head(sequence[:, 0]), head(sequence[:, :1]))
    head.channels_last = False
    assert_close(head(sequence.mT), expected)
    head.channels_last = True
    assert_close(head(sequence.view(2, 3, 4, 6)), expected)


@pytest.mark.parametrize("filler", [0.0, 1e30, torch.nan, torch.inf])
@pytest.mark.parametrize("padding", [1, 40])
def test_padding_changes_nothing(head, filler, padding):
    real = torch.randn(1, 4, 6, requires_grad=True)
    padded = torch.cat([real[:, :1], torch.full((1, padding, 6), filler), real[:, 1:]], dim=1)
    mask = torch.tensor([[True] + [False] * padding + [True] * 3])
    results, direction = [], torch.randn(1, 3, 16)
    for out in (head(padded, mask), head(real)):
        results.append((out, *torch.autograd.grad(out, (real, *head.parameters()), direction)))
    assert_close(*results)


def test_samples_do_not_affect_each_other(head):
    features = torch.randn(3, 5, 6) * torch.tensor([1.0, 100, 0.01]).view(3, 1, 1)
    lengths = [5, 2, 3]
    together = head(features, torch.arange(5) < torch.tensor(lengths)[:, None])
    alone = [head(features[row : row + 1, :length]) for row, length in enumerate(lengths)]
    assert_close(together, torch.cat(alone))


def test_the_backbones_scale_does_not_matter(head):
    features = torch.randn(2, 6, 3, 3)
    assert_close(head(features * 1000), head(features / 100))


def test_nothing_to_route_gives_zero_capsules_and_finite_gradients(head):
    features = torch.zeros(2, 3, 6, requires_grad=True)
    out = head(features, torch.tensor([[True], [False]]).expand(2, 3))
    out.norm(dim=-1).sum().backward()
    assert not out.any()
    assert all(tensor.grad.isfinite().all() for tensor in (features, *head.parameters()))
    assert head(torch.zeros(0, 6, 2, 2)).shape == (0, 3, 16)


def test_couplings_lie_on_the_map(head):
    mask = torch.rand(2, 3, 4) < 0.6
    mask[:, 0, 0] = True
    _, couplings = head(torch.randn(2, 6, 3, 4), mask, return_couplings=True)
    assert_close(couplings.sum((2, 3, 4)), torch.ones(1, 2, 3))
    assert torch.equal(couplings[0, ..., 0, 0] > 0, mask)


def test_low_precision(head):
    features = torch.randn(2, 6, 4, 4) * 300
    expected = head(features)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(head(features.bfloat16()), expected, rtol=0.05, atol=0.01)
    assert_close(head.half()(features.half()), expected.half(), rtol=0.01, atol=0.002)


@pytest.mark.parametrize(("classes", "positions"), [(2, 49), (10, 1), (26, 4), (100, 1)])
def test_it_learns_with_its_defaults(classes, positions):
    prototypes, head = torch.randn(classes, 1, 64), nn.CapsuleHead(64, classes)

    def draw(count):
        labels = torch.randint(classes, (count,))
        return 20 * (prototypes[labels] + torch.randn(count, positions, 64) / 2).relu(), labels

    optimizer = torch.optim.Adam(head.parameters())
    for _ in range(20 + classes):
        features, labels = draw(32)
        optimizer.zero_grad()
        ops.margin_loss(head(features).norm(dim=-1), labels).backward()
        optimizer.step()
    features, labels = draw(200)
    assert (head(features).norm(dim=-1).argmax(1) == labels).float().mean() > 0.8


def test_bad_input_is_named(head):
    with pytest.raises(ValueError, match=r"\[B, \.\.\., 6\].*channels_last=False"):
        head(torch.zeros(2, 6, 9))
    with pytest.raises(ValueError, match=r"\[B, 6, \.\.\.\].*channels_last=True"):
        head(torch.zeros(2, 3, 3, 6))
    with pytest.raises(TypeError, match=r"torch\.bool, false for padding"):
        head(torch.zeros(2, 9, 6), torch.ones(2, 9, dtype=torch.int64))
    with pytest.raises(ValueError, match=r"mask: expected shape \[2, 9\]"):
        head(torch.zeros(2, 9, 6), torch.ones(2, 8, dtype=torch.bool))
    with pytest.raises(TypeError, match="features: expected a tensor"):
        head({"last_hidden_state": torch.zeros(2, 9, 6)})


@pytest.mark.parametrize(("routing", "least"), [("self-routing", 0.62), ("em", 0.35)])
def test_a_hundred_noisy_classes_are_soon_told_apart(routing, least):
    torch.manual_seed(0)
    prototypes = torch.randn(100, 1, 64)
    head = nn.CapsuleHead(64, 100, routing=routing, channels=8, primary_size=32)
    optimizer = torch.optim.Adam(head.parameters(), 3e-3)
    for count in [16] * 40 + [200]:
        labels = torch.randint(100, (count,))
        _, scores, logits = head.classify(
            (prototypes[labels] + 2 * torch.randn(count, 9, 64)).relu()
        )
        optimizer.zero_grad()
        if logits is None:
            ops.spread_loss(scores, labels, 0.3).backward()
        else:
            torch.nn.functional.cross_entropy(logits, labels).backward()
        optimizer.step()
    assert (scores.argmax(1) == labels).float().mean() > least
