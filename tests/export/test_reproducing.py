"""With the manual's code, an exported file answers as `predict` does."""

import ast
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from PIL import Image
from support.docs import ROOT, blocks
from support.networks import narrow

from torchcaps import TorchcapsError, create_model, register_model
from torchcaps.data import Preprocessing
from torchcaps.export import export_onnx
from torchcaps.inference import predict
from torchcaps.nn import CapsuleHead, list_routings

onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore::torchcaps.TorchcapsWarning")


@pytest.fixture(scope="module")
def page():
    """The functions that the manual defines."""
    found = {}
    for block in blocks(ROOT / "docs/export.md"):
        if block.language == "python":
            tree = ast.parse(block.code)
            kinds = ast.Import | ast.ImportFrom | ast.FunctionDef
            tree.body = [node for node in tree.body if isinstance(node, kinds)]
            exec(compile(tree, "export.md", "exec"), found)
    return found


def noise(*shape):
    return np.random.default_rng(sum(shape)).integers(0, 256, shape, dtype=np.uint8)


@pytest.mark.parametrize("fit", ["stretch", "crop", "pad"])
@pytest.mark.parametrize("channels", [1, 3])
def test_the_plain_code_gives_the_very_pixels(page, fit, channels, tmp_path):
    preprocess, turned = Preprocessing((channels, 14, 19), fit=fit), Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(noise(40, 71, 3)).save(tmp_path / "turned.jpg", exif=turned)
    Image.fromarray(noise(33, 21, 3)).convert("P").save(tmp_path / "palette.png")
    for index, shape in enumerate([(14, 19, 3), (5, 9), (90, 31), (2, 200, 3), (64, 64, 3)]):
        Image.fromarray(noise(*shape)).save(tmp_path / f"{index}.png")
    for path in tmp_path.iterdir():
        with Image.open(path) as picture:
            assert np.array_equal(page["pixels"](picture, preprocess.to_dict()), preprocess(path))
    with pytest.raises(ValueError, match="needs torchcaps"):
        page["pixels"](Image.new("L", (9, 9)), replace(preprocess, fit="content").to_dict())


def check_answers(page, model, inputs, convert, folder):
    """Fits what familiarity needs, with a threshold that only some of the inputs reach."""
    with torch.no_grad():
        batch = torch.stack([model.preprocess(each) for each in inputs])
        labels = torch.arange(len(batch) - 1) % 2
        if (measure := model.eval().familiarity) is not None:
            summaries = measure.summarise(model.forward_features(batch[1:]))
            measure.fit(summaries, torch.eye(model.config.num_classes)[labels])
    values = sorted(result["familiarity"] for result in predict(model, inputs))
    model.familiarity_threshold = (values[0] + values[1]) / 2
    export_onnx(model, folder / "model.onnx")
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    results = predict(model, inputs)
    assert {result["familiar"] for result in results} == {True, False}
    for given, result in zip(inputs, results, strict=True):
        found = page["answer"](session, given, page[convert])
        assert found == pytest.approx({key: result[key] for key in found}, abs=1e-5)
    if find_spec("cv2"):
        check_opencv(folder / "model.onnx", session, torch.cat([batch, 0 * batch[:1]]).numpy())


def check_opencv(path, session, images):
    network = import_module("cv2").dnn.readNetFromONNX(str(path))
    network.setInput(images)
    names = [output.name for output in session.get_outputs()]
    expected = session.run(names, {"images": images})
    for found, values in zip(network.forward(names), expected, strict=True):
        np.testing.assert_allclose(found.reshape(values.shape), values, rtol=1e-4, atol=1e-4)


def pictures():
    found = [np.zeros((30 + index, 50), np.uint8) for index in range(5)]
    for index, picture in enumerate(found):
        picture[index : 12 + 3 * index, 5:20] = noise(12 + 2 * index, 15)
    return list(map(Image.fromarray, found))


def test_a_backbone_is_in_the_file(page, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Dinov2Config(patch_size=8, image_size=64, initializer_range=0.2, **sizes)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path / "backbone")
    options = {"backbone": str(tmp_path / "backbone"), "backbone_size": (32, 40)}
    model = create_model("capsule-head", (3, 20, 24), 2, **options)
    model.preprocess = Preprocessing((3, 20, 24), fit="crop")
    (tmp_path / "backbone").rename(tmp_path / "gone")
    check_answers(page, model, pictures(), "pixels", tmp_path)


def test_signals(page, tmp_path):
    model = narrow("capsule-head", (2, 45), 2)
    model.preprocess = Preprocessing((2, 45), fit="pad", mean=(100, 120), deviation=(50, 70))
    signals = [noise(2, length) for length in range(40, 45)]
    check_answers(page, model, signals, "as_in_torchcaps", tmp_path)


def test_volumes(page, tmp_path):
    model = narrow("pooled-head", (1, 7, 6, 9), 2)
    model.preprocess = Preprocessing((1, 7, 6, 9), per_scan=True)
    volumes = [noise(side, 8, 11) for side in range(5, 10)]
    check_answers(page, model, volumes, "as_in_torchcaps", tmp_path)


class AllRoutings(torch.nn.Module):
    """One export for all, as each takes seconds."""

    def __init__(self, input_shape, num_classes):
        super().__init__()
        self.stem = torch.nn.Conv2d(input_shape[0], 4, 6, stride=4)
        sizes = {"channels": 2, "primary_size": 4, "capsule_size": 4, "channels_last": False}
        self.heads = torch.nn.ModuleList(
            CapsuleHead(4, num_classes, routing=name, **sizes) for name in list_routings()
        )

    def forward(self, images):
        return torch.cat([head(self.stem(images)) for head in self.heads], dim=2) / 6


def test_a_users_network_with_every_routing_and_the_fit_content(page, tmp_path):
    register_model("mine")(lambda input_shape, num_classes: AllRoutings(input_shape, num_classes))
    model = create_model("mine", (1, 14, 14), 2)
    model.preprocess = Preprocessing((1, 14, 14), fit="content", background="dark")
    check_answers(page, model, pictures(), "as_in_torchcaps", tmp_path)


class Normalising(torch.nn.Linear):
    def forward(self, images):
        x = images.flatten(1)
        return super().forward(x / (x.square().sum(1, keepdim=True) + 1e-12).sqrt())


def test_a_small_epsilon_survives_and_no_constant_is_a_node(tmp_path):
    register_model("mine")(lambda input_shape, num_classes: Normalising(16, num_classes))
    export_onnx(create_model("mine", (1, 4, 4)), tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert np.isfinite(session.run(None, {"images": np.zeros((1, 1, 4, 4), np.float32)})).all()
    nodes = import_module("onnx").load(tmp_path / "model.onnx").graph.node
    assert "Constant" not in {node.op_type for node in nodes}  # OpenCV mistakes their types.


class Branching(torch.nn.Linear):
    def forward(self, images):
        x = images.flatten(1)
        return super().forward(x if x.mean() > 0.5 else -x)


def test_what_onnx_cannot_express_gets_a_short_error(tmp_path, capfd):
    register_model("mine")(lambda input_shape, num_classes: Branching(16, num_classes))
    with pytest.raises(TorchcapsError, match=r"branches.*test_reproducing\.py, line") as caught:
        export_onnx(create_model("mine", (1, 4, 4)), tmp_path / "model.onnx")
    assert "\n" not in str(caught.value) and not any(capfd.readouterr())
    assert not list(tmp_path.iterdir())
