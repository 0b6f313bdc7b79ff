"""The page, as Chromium shows it."""

import base64
import io
import json
import os
import re
import shutil
from contextlib import contextmanager

import matplotlib
import numpy as np
import pytest
import torch
from PIL import Image
from support.analysis import Apply, labelled_noise, linear, noise, own, saved, stacked, tiny
from support.runs import bars

from torchcaps import create_model, load
from torchcaps.analysis import make_report, perturb, trace_evidence
from torchcaps.analysis.drawing import draw
from torchcaps.cli import main
from torchcaps.models.loss import shrink

NAMES = ['<img src=x onerror="alert(1)">', r"$\frac{$ & {{ 7*7 }}", "猫</script>" + "w" * 80]
FILE = "<b>&amp;'.png" if os.name == "posix" else "&amp;'.png"
SHAPE = (3, 16, 24)
OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


@pytest.fixture(scope="module")
def browser():
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        sync_playwright = None
    if not (sync_playwright and (chromium := shutil.which("chromium"))):
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("needs Playwright, and chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


@contextmanager
def opened(browser, path):
    """A phone's view of a page, which must log nothing, fetch nothing and fit the screen."""
    page, problems = browser.new_page(viewport={"width": 360, "height": 740}, offline=True), []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("request", lambda request: request.url == path.as_uri() or problems.append(request.url))
    page.goto(path.as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.evaluate("[...document.images].every(i => i.naturalWidth && i.hasAttribute('alt'))")
    yield page
    page.close()
    assert not problems


def notices(page):
    """The sections that say that they do not apply."""
    return page.locator("section:has(.notice)").evaluate_all("all => all.map(each => each.id)")


def pixels(png):
    return np.asarray(Image.open(io.BytesIO(png)).convert("RGB")) / 255


def drawing(model, images, count=1, steps=60):
    """The model, with a decoder that has learned these images from their longest capsules."""
    out = model(images)
    first = model.decoder.layers[0]
    first.weight.data /= out.capsules.detach().std()
    optimizer = torch.optim.Adam(model.decoder.parameters(), 0.02)
    for _ in range(steps):
        drawn = sum(model.decode(out.capsules.detach(), j) for j in out.scores.topk(count)[1].T)
        optimizer.zero_grad()
        (drawn - shrink(images, drawn.shape[2:])).square().mean().backward()
        optimizer.step()
    return model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A run on colour files with awkward names, and its report beside a CNN, by the command."""
    root = tmp_path_factory.mktemp("report")
    run = saved(root / "run", drawing(tiny("capsnet", SHAPE), noise(6, SHAPE)), names=NAMES)
    lines = [{"epoch": 1, "train_loss": 0.5}, {"epoch": 2, "train_loss": None, "note": "mine"}]
    (run / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))
    rows = ["file\tlabel"]
    for index, image in enumerate(noise(6, SHAPE)):
        Image.fromarray((image * 255).byte().permute(1, 2, 0).numpy()).save(root / f"{index}{FILE}")
        rows.append(f"{index}{FILE}\t{NAMES[index % 3]}")
    (root / "labels.tsv").write_text("\n".join(rows), encoding="utf-8")
    cnn = saved(root / "cnn", tiny("cnn", SHAPE), names=NAMES)
    arguments = ["--data", root / "labels.tsv", "--compare", cnn, "--samples", 6, "--image", 4]
    with matplotlib.rc_context({"text.usetex": True}):
        assert main(["report", str(run), *map(str, arguments)]) == 0
        assert matplotlib.rcParams["text.usetex"]
    return root


def test_names_stay_text_and_every_section_is_there(browser, folder):
    with opened(browser, folder / "run" / "report.html") as page:
        assert page.locator(".confusion tbody th").all_text_contents() == NAMES
        assert page.locator(".classes tbody th").all_text_contents() == NAMES
        assert page.locator(".file").first.text_content().endswith(FILE)
        assert page.locator("script").count() == 1
        assert page.locator("#training .chart").count() == 1
        assert page.locator("#robustness .chart").count() == 5
        assert page.locator(".ratios tbody tr").count() == 6
        assert "may include training" in page.locator("header").inner_text()
        assert not re.findall(r"[a-z]\.[A-Z][a-z]+ ", page.locator("body").inner_text())
        assert notices(page) == []


def test_the_keyboard_moves_a_slider_and_the_decoders_picture_follows(browser, folder):
    image = (noise(6, SHAPE)[4] * 255).byte() / 255
    grid = perturb(load(folder / "run"), image, 1).pictures.transpose(0, 1, 3, 4, 2)

    def shown():
        seen = pixels(page.locator("#decoded").screenshot())
        rows, columns = (
            ((np.arange(side) + 0.5) * drawn / side).astype(int)
            for side, drawn in zip(SHAPE[1:], seen.shape, strict=False)
        )
        errors = np.abs(grid - seen[rows][:, columns]).mean(axis=(2, 3, 4))
        return np.unravel_index(errors.argmin(), errors.shape), errors.min()

    with opened(browser, folder / "run" / "report.html") as page:
        assert shown()[0][1] == 5
        page.locator("#element-3").focus()
        for key in ("End", "Tab", "ArrowLeft", "ArrowLeft"):
            page.keyboard.press(key)
        cell, error = shown()
        assert cell == (4, 3) and error < 0.01
        assert page.locator("#moved").inner_text() == "element 4: −0.10"
        assert page.locator("#element-3").input_value() == "5"

        page.locator("#perturbation .chooser input").first.press("ArrowRight")
        assert shown()[1] > error
        maps = page.locator("#routing .beside")
        page.locator("#routing .chooser input").first.press("ArrowRight")
        assert [maps.nth(index).is_visible() for index in range(3)] == [False, True, False]


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("cnn", {}, ["training", "routing", "reconstruction", "perturbation"]),
        (
            "ar-capsnet",
            {"decoder": False, "depth": 0},
            ["training", "reconstruction", "perturbation"],
        ),
    ],
)
def test_a_section_that_does_not_apply_says_so(browser, tmp_path, name, options, expected):
    run = saved(tmp_path / "run", tiny(name, (5, 20, 12), 2, **options))
    out = tmp_path / "new" / "report.html"
    make_report(run, labelled_noise(4, [0, 1], (5, 20, 12)), out=out, samples=2)
    with opened(browser, out) as page:
        assert notices(page) == expected
        assert "mean of the 5 channels" in page.locator("header").inner_text()


def test_a_decoder_that_draws_no_more_than_the_mean_picture_is_left_out(browser, tmp_path):
    images, labels = bars(12)
    run, out = (
        saved(tmp_path, tiny("capsnet", (1, 12, 12)), names=[*labels[:3]]),
        tmp_path / "r.html",
    )
    found = make_report(run, {"test": (images, labels)}, out=out, samples=1)
    assert not found["decoder"]["beats_mean_picture"]
    with opened(browser, out) as page:
        assert notices(page) == ["training", "reconstruction", "perturbation"]
        assert "no better than the mean" in page.locator("#reconstruction").inner_text()
        assert page.get_by_alt_text("Drawn from").count() == 0


def without_gradient(shape, classes):
    return torch.nn.Sequential(Apply(torch.Tensor.detach), linear(shape, classes))


@pytest.mark.parametrize(
    ("build", "missing", "tables"),
    [(stacked, [], 2), (without_gradient, ["evidence", "routing", "equivariance"], 0)],
)
def test_a_users_network(browser, tmp_path, build, missing, tables):
    out = tmp_path / "report.html"
    make_report(saved(tmp_path, own(build)), labelled_noise(6, range(3)), out=out, samples=1)
    with opened(browser, out) as page:
        assert set(notices(page)) == {"training", "reconstruction", "perturbation", *missing}
        assert page.locator("h1").inner_text() == "What this Net of my own learned"
        assert page.locator("#routing .maps:visible").count() == tables


@pytest.mark.parametrize(("shape", "noun"), [((2, 48), "signal"), ((1, 12, 14, 16), "volume")])
def test_signals_and_volumes(browser, tmp_path, shape, noun):
    model, out = drawing(tiny("capsnet", shape), noise(4, shape)), tmp_path / "report.html"
    make_report(saved(tmp_path, model), labelled_noise(4, range(3), shape), out=out, samples=1)
    with opened(browser, out) as page:
        assert notices(page) == ["training"]
        text = page.locator("body").inner_text()
        assert f"4 test {noun}s" in text and not re.search("image|digit|slant", text)


def test_a_mistake_is_shown_with_the_evidence_for_its_true_class(browser, tmp_path):
    shape, out = (3, 72, 96), tmp_path / "report.html"
    model = create_model("capsule-head", shape, 3, stem_channels=4, channels=2).eval()
    image = (noise(1, shape) * 255).byte()
    label = model(image / 255).scores.argmin(1)
    make_report(saved(tmp_path, model), {"test": (image, label)}, out=out, samples=1)
    with opened(browser, out) as page:
        assert "0%" in page.locator(".headlines").inner_text()
        assert "95% interval 0% to 80%" in page.locator(".headlines").inner_text()
        source = page.get_by_alt_text("Evidence for the true class").get_attribute("src")
    shown = pixels(base64.b64decode(source.partition(",")[2]))
    maps = (trace_evidence(model, image / 255, torch.tensor([each])) for each in range(3))
    drawn = [np.asarray(draw(image[0].numpy() / 255, shown.shape[1], each)) / 255 for each in maps]
    assert np.argmin([np.abs(each - shown).mean() for each in drawn]) == label


def test_overlapping_objects_are_drawn_in_two_colours(browser, tmp_path):
    images, labels = noise(3), np.array([[1, 1, 0], [0, 1, 1], [1, 0, 1]])
    model = drawing(tiny("ar-capsnet"), images, 2)
    run, out = saved(tmp_path, model, multi_label=True), tmp_path / "report.html"
    make_report(run, {"test": (images, labels)}, out=out, samples=2, image=0)
    with torch.no_grad():
        longest = model(images[:1]).scores.topk(2).indices
        first, second = model(images[:1], objects=longest).reconstruction[0, :, 0]
    with opened(browser, out) as page:
        source = page.get_by_alt_text("in two colours").first.get_attribute("src")
    both = pixels(base64.b64decode(source.partition(",")[2]))
    np.testing.assert_allclose(both[..., 0], first, atol=0.01)
    np.testing.assert_allclose(both[..., 2], second, atol=0.01)


def test_a_hundred_classes_of_large_noisy_pictures_stay_under_ten_megabytes(browser, tmp_path):
    shape = (3, 96, 96)
    model = tiny("ar-capsnet", shape, 100, capsule_size=16, stem_stride=6, depth=2)
    drawing(model, noise(20, shape))
    out = tmp_path / "report.html"
    make_report(saved(tmp_path, model), labelled_noise(20, range(100), shape), out=out, samples=2)
    assert out.stat().st_size < 10_000_000
    with opened(browser, out) as page:
        assert page.locator(".classes tbody tr").count() == 100
        assert "draws 32×32 pixels" in page.locator("#reconstruction").inner_text()
