"""The registry, the hooks of a routing, and what is particular to each layer."""

import math
import runpy

import pytest
import torch
from support.kernels import assert_parity
from torch.testing import assert_close

from torchcaps import TorchcapsError, nn, ops
from torchcaps.nn.routing import registry

DEFINITION = """
import torch
from torchcaps import nn, ops

@nn.register_routing("mine")
class Mine(nn.RoutingAlgorithm):
    def forward(self, u, weight, *, activation=None, mask=None):
        return ops.squash(torch.einsum("bik,ijkd->bjd", u, weight)) * {}, None, None
"""


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_routings", dict(registry._routings))


def test_running_a_definition_again_replaces_it_but_a_taken_name_is_refused(tmp_path):
    for name, factor in (("first", 1), ("second", 0)):
        (tmp_path / "mine.py").write_text(DEFINITION.format(factor))
        runpy.run_path(str(tmp_path / "mine.py"), run_name=name)
        assert nn.DenseCapsules(4, 2, 3, 2, routing="mine")(torch.ones(1, 4, 2)).any() == factor
    exec(compile(DEFINITION.format(1), "<cell 2>", "exec"), {"__name__": "second"})
    assert "mine" in nn.list_routings()
    with pytest.raises(TorchcapsError, match=r"'mine' is taken by second\.Mine"):
        exec(compile(DEFINITION.format(1), "other.py", "exec"), {"__name__": "other"})
    with pytest.raises(TorchcapsError, match="'em' is taken"):
        nn.register_routing("em")(type("EMRouting", (nn.RoutingAlgorithm,), {}))


def test_entry_points_are_asked_before_a_name_is_refused(monkeypatch):
    late = type("Late", (nn.RoutingAlgorithm,), {})
    load = lambda: nn.register_routing("late")(late)  # noqa: E731
    monkeypatch.setattr("torchcaps.plugins.load_entry_points", load)
    assert isinstance(nn.create_routing("late"), late)
    with pytest.raises(TorchcapsError, match=r"unknown routing 'e'.*dynamic, em.*--import"):
        nn.DenseCapsules(4, 2, 3, 2, routing="e")


def test_options_reach_the_routing_or_are_refused():
    layer = nn.DenseCapsules(4, 2, 3, 2, routing="em", iterations=5)
    assert len(layer.route(torch.rand(1, 4, 2)).couplings) == 5
    assert nn.CapsuleHead(4, 2, routing="inverted-dot").routing.iterations == 2
    with pytest.raises(TorchcapsError, match="no option 'iterations': it has none"):
        nn.CapsuleHead(4, 2, routing="self-routing", iterations=3)
    with pytest.raises(TorchcapsError, match="no option 'leaky': its options are iterations"):
        nn.create_routing("em", leaky=True)
    with pytest.raises(TypeError, match="iterations: give this to the routing"):
        nn.ConvCapsules(4, 2, 3, 2, routing=nn.create_routing("em"), iterations=2)
    with pytest.raises(TypeError, match="a name or a RoutingAlgorithm instance"):
        nn.DenseCapsules(4, 2, 3, 2, routing=nn.RoutingAlgorithm)


def test_a_routing_makes_its_own_parameters_and_a_wrong_result_is_named():
    class Gated(nn.RoutingAlgorithm):
        def build(self, sizes):
            self.gate = torch.nn.Parameter(torch.zeros(sizes.out_capsules))

        def initialise(self, weight, sizes):
            weight.fill_(1 / sizes.in_capsules)

        def forward(self, u, weight, *, activation=None, mask=None):
            poses = torch.einsum("bik,ijkd->bjd", u, weight)
            return poses, self.gate.sigmoid().expand(len(u), -1), None

    layer, u = nn.DenseCapsules(4, 2, 3, 5, routing=Gated()), torch.ones(1, 4, 2)
    assert [*layer.state_dict()] == ["weight", "routing.gate"]
    assert_close(layer.route(u).poses, torch.full((1, 3, 5), 2.0))
    assert_close(layer(u).norm(dim=2), torch.full((1, 3), 0.5))
    for result, message in ((u, "poses, activations, couplings"), ((u, None, None), "1, 3, 5")):
        layer.routing.forward = lambda *_, result=result, **__: result
        with pytest.raises((TypeError, ValueError), match=f"routing 'Gated'.*{message}"):
            layer(u)


@pytest.mark.parametrize(
    ("new", "old", "shape"),
    [
        (nn.DenseCapsules, nn.DynamicCapsules, (2, 6, 4)),
        (nn.ConvCapsules, nn.ConvDynamicCapsules, (2, 3, 3, 6, 4)),
    ],
)
def test_dynamic_routing_is_the_dynamic_layers(new, old, shape):
    u, results = ops.squash(torch.randn(shape)), []
    for build in (new, old):
        layer = build(6, 4, 3, 5, iterations=2, leaky=True)
        torch.manual_seed(1)
        torch.nn.init.normal_(next(layer.parameters()), std=0.5)
        with nn.record_couplings(layer) as records:
            out = layer(u, return_couplings=True)
        (record,) = records
        assert record.leaky and record.layer == ""
        results.append((layer(u), out, record.values, record.evidence))
    assert_close(*results)


@pytest.mark.parametrize("build", [nn.DenseCapsules, nn.DynamicCapsules])
def test_the_kernel_keeps_couplings_only_when_asked(each_build, monkeypatch, build):
    route, kept = ops.dynamic.cpu.route, []
    monkeypatch.setattr(ops.dynamic.cpu, "route", lambda *a: kept.append(a[-1]) or route(*a))
    layer, u = build(6, 4, 3, 5), torch.rand(2, 6, 4)
    with nn.record_couplings(layer):
        layer(u)
    layer(u), layer.classify(u), layer.route(u)
    nn.set_backend(layer, "reference")
    layer(u)
    assert kept == [True, False, False, True]


def test_only_short_inputs_are_lengthened():
    layer, u = (
        nn.DenseCapsules(6, 4, 3, 5),
        torch.nn.functional.normalize(torch.randn(1, 6, 4), dim=2),
    )
    assert_close(layer(0.3 * u), ops.dynamic_routing(0.3 * u, layer.weight))
    assert_close(layer(0.1 * u), ops.dynamic_routing(0.25 * u, layer.weight), atol=1e-4, rtol=1e-3)
    layer.min_length = 0
    assert_close(layer(0.1 * u), ops.dynamic_routing(0.1 * u, layer.weight))


@pytest.mark.parametrize("backend", ["reference", "auto"])
def test_a_head_takes_its_logits_from_unscaled_votes(backend):
    head = nn.CapsuleHead(6, 3, routing="dynamic", channels=2, backend=backend)
    torch.nn.init.normal_(head.position_weight)
    exact = nn.CapsuleHead(6, 3, routing="dynamic", channels=2).double()
    exact.load_state_dict(head.state_dict())

    def formula(features):
        x = features / features.square().mean((1, 2), keepdim=True).sqrt()
        u = ops.squash(exact.primary(x).unflatten(2, (2, 8)))
        votes = torch.einsum("bptk,tjkd->bptjd", u, exact.gain * exact.weight)
        share, logits = (x @ exact.position_weight).softmax(1), torch.zeros_like(votes[..., 0])
        for _ in range(3):
            c = logits.softmax(3)
            v = ops.squash(torch.einsum("bp,bptj,bptjd->bjd", share, c, votes))
            logits = logits + torch.einsum("bptjd,bjd->bptj", votes, v)
        return v, c

    def fast(features):
        v, couplings = head(features=features, return_couplings=True)
        return v, couplings[-1]

    assert_parity(fast, formula, [torch.randn(2, 5, 6)])


@pytest.mark.parametrize("options", [{"bias": True, "leaky": True}, {"detach": True}])
def test_activations_of_one_give_plain_dynamic_routing(options):
    layer = nn.DenseCapsules(6, 4, 3, 5, matrices=2, min_length=0, **options)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    exact = nn.DenseCapsules(6, 4, 3, 5, matrices=2, min_length=0, **options).double()
    exact.load_state_dict(layer.state_dict())
    assert_parity(lambda u: layer(u, activation=torch.ones(2, 6)), exact, [torch.randn(2, 6, 4)])


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("matrices", [8, 2])
def test_sharpness_multiplies_the_logits(backend, matrices):
    def formula(u, weight):
        votes = torch.einsum("bik,ijkd->bijd", u, weight.repeat(8 // matrices, 1, 1, 1))
        logits = torch.zeros_like(votes[..., 0])
        for _ in range(3):
            v = ops.squash(torch.einsum("bij,bijd->bjd", logits.softmax(2), votes))
            logits = logits + 4 * torch.einsum("bijd,bjd->bij", votes, v)
        return v

    def fast(u, weight):
        return ops.dynamic_routing(u, weight, sharpness=4, backend=backend)

    inputs = [torch.randn(2, 8, 4) / 2, torch.randn(matrices, 3, 4, 5) / 3]
    assert_parity(fast, formula, inputs)
    with pytest.raises(ValueError, match="sharpness: expected a number above 0"):
        ops.dynamic_routing(*inputs, sharpness=0)


def test_class_attention_is_a_softmax_over_positions_for_each_channel():
    layer = nn.DenseCapsules(10, 4, 3, 5, routing="class-attention", matrices=2)
    query, u = torch.nn.init.normal_(layer.routing.query), torch.randn(2, 5, 2, 4)
    c = (torch.einsum("bpf,mjf->bpmj", u.flatten(2), query) * math.sqrt(4)).softmax(1) / 2
    assert_close(layer(u), ops.squash(torch.einsum("bpmj,bpmk,mjkd->bjd", c, u, layer.weight)))


@pytest.mark.parametrize("routing", nn.list_routings())
def test_a_heads_result_does_not_grow_with_its_map(routing):
    head, features = nn.CapsuleHead(6, 3, routing=routing), torch.randn(2, 5, 6)
    assert_close(head(features.repeat(1, 7, 1)), head(features))


def test_self_attention_starts_as_its_paper_does():
    layer = nn.DenseCapsules(16, 8, 10, 16, routing="self-attention")
    assert layer.weight.std().item() == pytest.approx(math.sqrt(2 / (16 * 10 * 8)), rel=0.02)
    assert sum(parameter.numel() for parameter in layer.parameters()) == 20_640


def test_every_layer_of_a_network_is_recorded_on_its_grid():
    model = torch.nn.Sequential(
        nn.PrimaryCapsules(1, 2, 4, kernel_size=3),
        nn.ConvAttentionCapsules(2, 4, 3, 4),
        nn.ConvDynamicCapsules(3, 4, 2, 4, padding="valid", bias=True),
        torch.nn.Flatten(1, -2),
        nn.DynamicCapsules(12, 4, 6, 4),
        nn.DenseCapsules(6, 4, 5, 4, routing="em"),
    )
    images = torch.rand(7, 1, 9, 11)
    with nn.record_couplings(model) as records, nn.record_couplings(model[1]) as inner:
        model(images)
    model(images)
    assert [(r.layer, r.kind, r.values.shape, r.evidence is None) for r in records] == [
        ("1", "attention", (1, 7, 4, 5, 2, 3), True),
        ("2", "dynamic", (3, 7, 2, 3, 27, 2), True),
        ("4", "dynamic", (3, 7, 2, 3, 2, 6), False),
        ("5", "em", (3, 7, 6, 5), True),
    ]
    assert len(inner) == 1 and not any(layer._forward_hooks for layer in model)
    for record in records:
        assert_close(record.values.sum(record.sum_axes).mean(), torch.tensor(1.0))
    assert_close(records[2].evidence.sum((1, 2, 3)), model[:5](images).norm(dim=2))


@pytest.mark.parametrize("reduce", [torch.sum, torch.mean])
def test_a_head_takes_one_mean_whether_its_routing_sums_or_averages(reduce):
    class Pooled(nn.RoutingAlgorithm):
        def forward(self, u, weight, *, activation=None, mask=None):
            return ops.squash(reduce(torch.einsum("bik,ijkd->bijd", u, weight), 1)), None, None

    head, features = nn.CapsuleHead(6, 5, routing=Pooled()), torch.randn(4, 3, 6)
    assert head(features).norm(dim=2).mean() > 0.01
    assert_close(head(features.repeat(1, 20, 1)), head(features))
    with torch.device("meta"):
        loaded = nn.CapsuleHead(6, 5, routing=Pooled())
    loaded.load_state_dict(head.state_dict(), assign=True)
    assert_close(loaded(features), head(features))
