"""What every routing promises, the built-in ones and a user's alike."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.kernels import relative_error
from torch.nn.utils import prune
from torch.testing import assert_close

from torchcaps import nn, ops


class Plain(nn.RoutingAlgorithm):
    """As a user would write one: it knows nothing of masks or shared matrices."""

    def forward(self, u, weight, *, activation=None, mask=None):
        votes = torch.einsum("bik,ijkd->bijd", u, weight)
        couplings = (votes * ops.squash(votes.sum(1))[:, None]).sum(3).softmax(2)
        return ops.squash((couplings[..., None] * votes).sum(1)), None, couplings


@pytest.fixture(params=[*nn.list_routings(), "a user's"])
def routing(request):
    return Plain() if request.param == "a user's" else request.param


def stirred(layer):
    """Moves the parameters that start at 0 or 1, which would hide mistakes."""
    for parameter in layer.parameters():
        parameter.data += torch.randn_like(parameter) / 10
    return layer


def dense(routing, **options):
    return stirred(nn.DenseCapsules(12, 4, 3, 5, routing=routing, **options))


def capsules(*shape):
    return ops.squash(torch.randn(*shape, 4))


@pytest.fixture(params=["dense", "shared", "convolutional", "head"])
def case(request, routing):
    """A layer, an input, and a mask for it."""
    if request.param == "head":
        layer = nn.CapsuleHead(4, 3, routing=routing, channels=2, channels_last=True)
        layer, u, size = stirred(layer), torch.randn(3, 3, 2, 4), (3, 2)
    elif request.param == "convolutional":
        layer = nn.ConvCapsules(2, 4, 3, 5, routing=routing, stride=2)
        layer, u, size = stirred(layer), capsules(3, 4, 3, 2), (4, 3)
    else:
        layer = dense(routing, matrices=4 if request.param == "shared" else None)
        u, size = capsules(3, 12), (12,)
    mask = torch.ones(3, *size, dtype=torch.bool)
    mask[1, 1] = False
    return layer, u, mask


def class_loss(layer, classes, labels):
    if layer.loss == "cross-entropy":
        return F.cross_entropy(classes.logits, labels)
    return {"margin": ops.margin_loss, "spread": ops.spread_loss}[layer.loss](
        classes.scores, labels
    )


def gradients(layer, u, *rest):
    u = u.clone().requires_grad_()
    out = layer(u, *rest)
    direction = torch.linspace(-1, 1, out.numel()).view(out.shape)
    return out, *torch.autograd.grad((out * direction).sum(), (u, *layer.parameters()))


def test_samples_do_not_affect_each_other(case):
    layer, u, mask = case
    u[2] /= 100
    alone = [layer(u[row : row + 1], mask[row : row + 1]) for row in range(3)]
    assert_close(layer(u, mask), torch.cat(alone), atol=1e-4, rtol=1e-4)
    assert layer(u[:0]).shape == (0, *alone[0].shape[1:])


def test_the_order_of_the_inputs_does_not_matter(routing):
    layer, u, order = dense(routing), capsules(2, 12), torch.randperm(12)
    expected = layer(u)
    for parameter in layer.parameters():
        if len(parameter) == 12:
            parameter.data = parameter.data[order]
    assert_close(layer(u[:, order]), expected)
    shared, u = dense(routing, matrices=4), capsules(2, 3, 4)
    assert_close(shared(u[:, [2, 0, 1]]), shared(u))


def test_what_padding_holds_changes_nothing(case):
    layer, u, mask = case
    spoilt = u.clone()
    spoilt[~mask] = torch.nan
    assert_close(gradients(layer, spoilt, mask), gradients(layer, u, mask))
    assert not torch.allclose(layer(u, mask)[1], layer(u)[1])


def test_padding_is_as_good_as_absent(routing):
    head = stirred(nn.CapsuleHead(4, 3, routing=routing, channels=2))
    mask = torch.arange(5).expand(2, 5) < 3
    x, u = torch.randn(2, 5, 4), capsules(2, 5, 4) / 10
    assert_close(head(x, mask), head(x[:, :3]))
    layer = dense(routing, matrices=4)
    assert_close(layer(u, mask[..., None].expand(2, 5, 4)), layer(u[:, :3]))


def test_shared_matrices_are_repeated_matrices(routing):
    shared, full, u = dense(routing, matrices=4), dense(routing), capsules(2, 12)
    if routing == "class-attention":  # Only shared queries read a whole position, so both get none.
        for layer in (shared, full):
            layer.routing.query.data.zero_()
        full.weight.data = torch.cat([shared.weight.data] * 3)
        assert_close(shared(u), full(u))
        return
    for ours, theirs in zip(full.parameters(), shared.parameters(), strict=True):
        ours.data = torch.cat([theirs.data] * (len(ours) // len(theirs)))
    assert_close(shared(u), full(u))


def test_each_window_is_a_dense_layer(routing):
    layer = stirred(nn.ConvCapsules(4, 4, 3, 5, routing=routing, dims=1, min_length=0))
    same, u, a = dense(routing, min_length=0), capsules(2, 3, 4), torch.rand(2, 3, 4)
    same.load_state_dict(layer.state_dict())
    assert_close(layer(u, activation=a)[:, 1], same(u, activation=a))
    inside = torch.tensor([False, True, True])[:, None].expand(2, 3, 4)
    assert_close(layer(u)[:, 0], same(u.roll(1, 1), inside))


def test_zeros_and_nothing_at_all_stay_finite(case):
    layer, u, mask = case
    for arguments in ((torch.zeros_like(u),), (u, torch.zeros_like(mask)), (u * 1e-20,)):
        assert all(tensor.isfinite().all() for tensor in gradients(layer, *arguments))


def test_bfloat16(case):
    layer, u, mask = case
    u = u.bfloat16()
    expected = layer(u.float(), mask)
    with torch.autocast("cpu", torch.bfloat16):
        out, *grads = gradients(layer, u, mask)
    assert out.dtype == torch.float32 and relative_error(out, expected) <= 2e-2
    whole = gradients(layer.bfloat16(), u, mask)
    assert whole[0].dtype == torch.bfloat16
    assert all(tensor.isfinite().all() for tensor in (*grads, *whole))


def test_couplings_sum_to_one_where_they_say_and_evidence_to_the_length(case, routing):
    layer, u, mask = case
    with nn.record_couplings(layer) as records:
        out = layer(u, mask)
    assert_close(out, layer(u, mask))
    (record,) = records
    assert record.kind == (routing if isinstance(routing, str) else "Plain")
    sums = record.values.sum(record.sum_axes)
    assert_close(sums[sums > 0], torch.ones_like(sums[sums > 0]))
    assert (sums > 0).float().mean() > 0.4
    assert_close(layer.route(u, mask).couplings.flatten(), record.values.flatten())
    assert (record.evidence is None) != (
        routing in ("dynamic", "class-attention", "self-attention")
    )
    if record.evidence is not None:
        assert_close(record.evidence.sum(record.input_axes), out.norm(dim=-1))
    if record.grid_of == "inputs":
        assert not record.values[:, ~mask].any()


def test_a_class_layer_scores_as_its_lengths_rank_and_trains_every_parameter(routing):
    layer, u = dense(routing), capsules(8, 12)
    classes = layer.classify(u)
    assert_close(classes.capsules, layer(u))
    assert ((classes.scores >= 0) & (classes.scores <= 1)).all()
    assert torch.equal(classes.scores.argmax(1), classes.capsules.norm(dim=2).argmax(1))
    assert (classes.logits is not None) == (layer.loss == "cross-entropy")
    if classes.logits is not None:
        assert_close(classes.logits.softmax(1), classes.scores)
    class_loss(layer, classes, torch.arange(8) % 3).backward()
    assert all(parameter.grad is not None for parameter in layer.parameters())


def test_pruning_reaches_every_result(routing):
    layer, u = dense(routing), capsules(2, 12)
    prune.identity(layer, "weight")
    before = layer.route(u).poses
    layer.weight_mask[:6] = 0
    assert not torch.allclose(layer.route(u).poses, before)


def test_one_instance_serves_two_layers(routing):
    instance = nn.create_routing(routing) if isinstance(routing, str) else routing
    first, u = dense(instance), capsules(2, 12)
    expected = first(u)
    second = nn.DenseCapsules(3, 5, 7, 6, routing=instance)
    assert first.routing is instance and second(first(u)).shape == (2, 7, 6)
    assert_close(copy.deepcopy(first)(u), expected)
    assert not {*first.parameters()} & {*second.parameters()}


def test_the_meta_device(case):
    layer, u, mask = case
    shape, u = layer(u).shape, u.to("meta")
    with nn.record_couplings(layer.to("meta")):
        layer(u, mask.to("meta")).sum().backward()
    assert layer.classify(u).capsules.shape == shape


def test_export_with_any_batch(routing):
    model = torch.nn.Sequential(
        nn.ConvCapsules(2, 4, 4, 4, routing=routing, dims=1), dense(routing, matrices=4)
    )
    shapes = [{0: torch.export.Dim("batch")}]
    program = torch.export.export(model, (capsules(2, 3, 2),), dynamic_shapes=shapes)
    u = capsules(5, 3, 2)
    assert_close(program.module()(u), model(u))


def test_a_stack_of_three_learns_behind_a_plain_convolution(routing):
    labels = torch.arange(32) % 4
    images = (torch.rand(4, 1, 12, 12) < 0.2)[labels] * 0.8 + torch.rand(32, 1, 12, 12) / 5
    body = torch.nn.Sequential(
        torch.nn.Conv2d(1, 8, 3),
        torch.nn.ReLU(),
        nn.PrimaryCapsules(8, 4, 8, kernel_size=3, stride=2),
        nn.ConvCapsules(4, 8, 4, 8, routing=routing, padding="valid"),
        nn.DenseCapsules(16, 8, 8, 8, routing=routing),
    )
    last = nn.DenseCapsules(8, 8, 4, 8, routing=routing)
    assert last(body(images)).norm(dim=2).mean() > 0.01
    optimizer = torch.optim.Adam([*body.parameters(), *last.parameters()], 3e-3)
    for _ in range(150):
        classes = last.classify(body(images))
        if torch.equal(classes.scores.argmax(1), labels):
            return
        optimizer.zero_grad()
        class_loss(last, classes, labels).backward()
        optimizer.step()
    pytest.fail("the stack did not fit 32 easy images")


@pytest.mark.parametrize(("classes", "size"), [(2, (7, 7)), (10, (2, 3, 2)), (100, (2,))])
def test_a_head_learns_with_its_defaults(routing, classes, size):
    prototypes = torch.randn(classes, 32, *(1 for _ in size))
    options = {"routing": routing, "channels": 4, "channels_last": False}
    head = nn.CapsuleHead(32, classes, **options)

    def draw(count):
        labels = torch.randint(classes, (count,))
        return 20 * (prototypes[labels] + torch.randn(count, 32, *size) / 2).relu(), labels

    optimizer = torch.optim.AdamW(head.parameters())
    for _ in range(30 + classes):
        features, labels = draw(16)
        optimizer.zero_grad()
        class_loss(head, head.classify(features), labels).backward()
        optimizer.step()
    features, labels = draw(100)
    assert (head.classify(features).scores.argmax(1) == labels).float().mean() > 0.8
