"""Models and layers under torch.export, torch.compile, copying and pickling."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

from torchcaps import capsule_loss, nn, ops
from torchcaps.data import Preprocessing

LABELS = torch.tensor([2, 0, 1])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def step(model, images):
    out = model(images, LABELS)
    return out.scores, capsule_loss(out, images, LABELS)


def results(function, module, *inputs):
    out, loss = function(module, *inputs)
    return out, loss, torch.autograd.grad(loss, list(module.parameters()))


def test_torch_export_with_a_free_batch(model, images):
    shapes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(model, (images[:2].clone(),), dynamic_shapes=shapes)
    assert "torchcaps." not in " ".join(str(node.target) for node in program.graph.nodes)
    for batch in (images[:1], images):
        assert_close(program.module()(batch), model(batch), rtol=1e-5, atol=1e-5)


def test_a_training_step_compiles_to_one_graph(model, images):
    twin, compiled = copy.deepcopy(model), torch.compile(step, fullgraph=True, backend="aot_eager")
    expected = results(step, twin.train(), images)
    assert_close(results(compiled, model.train(), images), expected, rtol=1e-5, atol=1e-5)
    assert_close(model.state_dict(), twin.state_dict())


def test_inductor_trains_as_eager_does(capsnet, images):
    capsnet.decoder = None

    def encode(model, images):
        capsules = model(images).capsules
        return capsules, capsules.sum()

    # No decoder and scalar code, because each generated kernel costs seconds of C++ compilation.
    options = {"cpp.simdlen": 0, "cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}
    compiled = results(torch.compile(encode, fullgraph=True, options=options), capsnet, images)
    assert_close(compiled, results(encode, capsnet, images), rtol=1e-5, atol=1e-5)


def test_the_local_layer_and_the_head_compile_to_one_graph():
    torch.manual_seed(0)
    layers = torch.nn.ModuleList([nn.ConvDynamicCapsules(2, 3, 2, 4, dims=1), nn.CapsuleHead(8, 3)])

    def classify(layers, u, mask):
        scores = layers[1](layers[0](u, mask).flatten(2), mask).norm(dim=-1)
        return scores, ops.margin_loss(scores, LABELS)

    inputs = torch.randn(3, 5, 2, 3), torch.arange(5) < LABELS[:, None] + 2
    compiled = torch.compile(classify, fullgraph=True, backend="aot_eager")
    assert_close(results(compiled, layers, *inputs), results(classify, layers, *inputs))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_equal_and_separate(model, images, duplicate):
    model.class_names, model.preprocess = ["a", "b", "c"], Preprocessing(images.shape[1:])
    expected = results(step, model, images)
    twin = duplicate(model)
    assert (twin.class_names, twin.preprocess) == (model.class_names, model.preprocess)
    assert_close(results(step, twin, images), expected, rtol=0, atol=0)
    for parameter in twin.parameters():
        parameter.data.mul_(1.5)
    assert not torch.equal(twin(images).scores, expected[0])
    assert torch.equal(model(images).scores, expected[0])
