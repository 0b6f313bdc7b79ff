import math
from dataclasses import asdict, fields, replace
from pathlib import Path

import pytest
import torch
from support.runs import MODELS

from torchcaps import TorchcapsError
from torchcaps.settings import parse
from torchcaps.training.optimization import learning_rate, make_optimizers, update_average
from torchcaps.training.recipe import Augmentation, Loss, Recipe
from torchcaps.training.recipe_files import read_recipe


def from_text(tmp_path, text, model="capsnet", **overrides):
    (tmp_path / "mine.toml").write_text(text)
    return read_recipe(tmp_path / "mine.toml", model, overrides).resolve()


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("name", ["default", "digits", "long", "paper", "photos"])
def test_shipped_recipes_flip_only_photographs_and_survive_their_record(name, model):
    recipe = read_recipe(name, model, {}).resolve().fitted(1000)
    assert recipe.augmentation.flip == (name == "photos")
    assert parse(Recipe, asdict(recipe)) == recipe


@pytest.mark.parametrize("model", MODELS)
def test_the_default_adapts_to_the_data(model):
    recipe = read_recipe("default", model, {}).resolve()
    assert recipe.validation_limit <= 2000
    assert 30 < recipe.fitted(3600).epochs * 3600 / 700 < 90  # Seconds for the sample.
    few = recipe.fitted(270)
    assert few.epochs * math.ceil(270 / few.batch_size) >= recipe.min_steps > 0
    short = read_recipe("default", model, {"epochs": 3}).resolve()
    assert short.fitted(270).batch_size == 16
    assert short.fitted(270).learning_rate < short.fitted(58_000).learning_rate
    assert short.fitted(58_000) == short


def test_a_batch_size_that_is_asked_for_stays(tmp_path):
    assert (
        read_recipe("default", "cnn", {"batch_size": 100}).resolve().fitted(101).batch_size == 100
    )
    assert from_text(tmp_path, "batch_size = 64\nepochs = 1").fitted(101).batch_size == 64


@pytest.mark.parametrize(
    ("given", "key", "inherited", "value"),
    [
        ({"batch_size": 64}, "min_steps", 300, 0),
        ({"batch_size": 64, "min_steps": 9}, "min_steps", 300, 9),
        ({"learning_rate": 0.1}, "scale_rate", True, False),
        ({"minutes": 1}, "epochs", 8, None),
        ({"validation": 0.2}, "validation_from", 1000, 0),
        ({"patience": 2}, "validation_from", 1000, 0),
        ({"keep": "best"}, "validation_from", 1000, 0),
        ({"keep": "last"}, "validation_from", 1000, 1000),
    ],
)
def test_an_inherited_value_yields_to_what_is_given(given, key, inherited, value):
    recipes = [read_recipe("long", "cnn", each).resolve(dims=1) for each in ({}, given)]
    assert [getattr(recipe, key) for recipe in recipes] == [inherited, value]


def test_the_first_papers_schedule():
    recipe = read_recipe("paper", "capsnet", {}).resolve().fitted(60_000)
    assert (recipe.optimizer, recipe.batch_size, recipe.augmentation.shift) == ("adam", 128, 2)
    assert recipe.epochs * 60_000 == 300_000 * 128
    rates = [learning_rate(recipe, step, 469) for step in (0, 1000, 4000, 400_000)]
    assert rates == pytest.approx([1e-3, 1e-3 * 0.96**0.5, 1e-3 * 0.96**2, 1e-6])


def test_the_second_papers_schedule_and_optimiser():
    recipe = read_recipe("paper", "ar-capsnet", {}).resolve().fitted(54_000)
    assert (recipe.epochs, recipe.batch_size, recipe.options) == (20, 100, {"dropout": 0.5})
    rates = [learning_rate(recipe, step, 540) for step in (0, 10_000, 26_999, 27_000)]
    assert rates == pytest.approx([1e-3, 5e-4, 1e-3 / 3.6999, 1e-3 / 3.7 / 2])
    (optimizer,) = make_optimizers(torch.nn.Linear(2, 2), recipe)
    assert isinstance(optimizer, torch.optim.RMSprop)
    assert (optimizer.defaults["alpha"], optimizer.defaults["eps"]) == (0.9, 1e-8)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("one-cycle", [0.5, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 0.853553, 0.5, 0.146447]),
        ("constant", [0.5, 1, 1, 1, 1]),
    ],
)
def test_schedules_span_the_run(schedule, expected):
    recipe = Recipe(epochs=1, schedule=schedule, warmup=0.2, learning_rate=1)
    assert [learning_rate(recipe, step, 5) for step in range(5)] == pytest.approx(expected, 1e-5)
    assert learning_rate(recipe, 0, 1) == 1


def test_augmentation_fades_over_the_end_of_the_run_but_flips_go_on():
    amounts = Augmentation(shift=2, rotation=10, scale=0.2, shear=0.4, elastic=1, flip=True)
    whole = {key: value for key, value in asdict(amounts).items() if key != "fade"}
    fading = replace(amounts, fade=0.5)
    assert amounts.keywords(0.99) == fading.keywords(0.5) == whole
    assert fading.keywords(0.75) == {key: value / 2 for key, value in whole.items()} | {
        "flip": True
    }


def test_weight_decay_spares_biases():
    layer = torch.nn.Linear(2, 2)
    weight, bias = layer.weight.clone(), layer.bias.clone()
    (optimizer,) = make_optimizers(
        layer, Recipe(optimizer="adamw", learning_rate=1, weight_decay=0.5)
    )
    layer.weight.grad, layer.bias.grad = torch.zeros(2, 2), torch.zeros(2)
    optimizer.step()
    assert torch.equal(layer.weight, weight / 2) and torch.equal(layer.bias, bias)


@pytest.mark.parametrize(("step", "expected"), [(0, 9.0), (1000, 2.5)])
def test_the_average_forgets_its_start_quickly(step, expected):
    average = {"weight": torch.tensor(0.0), "count": torch.tensor(0)}
    update_average(average, {"weight": torch.tensor(10.0), "count": torch.tensor(7)}, 0.75, step)
    assert (average["weight"].item(), average["count"].item()) == pytest.approx((expected, 7))


def test_a_file_builds_on_its_base_and_overrides_win(tmp_path):
    text = """
        base = "paper"
        batch_size = 50
        learning_rate = 0.5
        [augmentation]
        rotation = 10
        [models.capsnet]
        learning_rate = 0.25
        options = { iterations = 1, leaky = true }
    """
    recipe = from_text(tmp_path, text, options={"iterations": 2})
    assert (recipe.schedule, recipe.batch_size, recipe.learning_rate) == ("exponential", 50, 0.25)
    assert recipe.augmentation == Augmentation(shift=2, rotation=10)
    assert recipe.options == {"iterations": 2, "leaky": True}
    other = from_text(tmp_path, text, "ar-capsnet")
    assert (other.optimizer, other.batch_size, other.learning_rate) == ("rmsprop", 50, 0.5)
    assert from_text(tmp_path, "") == read_recipe("default", "capsnet", {}).resolve()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learning_rat = 1", "unknown key 'learning_rat': did you mean 'learning_rate'"),
        ("[augmentation]\nflips = true", "did you mean 'augmentation.flip'"),
        ("[models.cnn]\nepoch = 3", "unknown key 'epoch'"),
        ("[models.capsnets]", "unknown model 'capsnets'"),
        ("[options]\ndropout = 0.1", "unknown capsnet option 'dropout'"),
        ("[options]\nnum_classes = 3", "comes from the data"),
        ("epochs = 0", "epochs: expected a whole number that is at least 1, received 0"),
        ("epochs = 2.5", "whole number"),
        ("epochs = true", "whole number"),
        ("learning_rate = nan", "above 0"),
        ("learning_rate = inf", "above 0"),
        ("learning_rate = 1e300", "learning_rate: .* at most"),
        ("min_learning_rate = 1e300", "at most"),
        ("weight_decay = 1e300", "at most"),
        ("validation = 1", "below 1"),
        ("optimizer = 'sgd'", "one of adam, adamw, rmsprop"),
        ("loss = 3", "loss: expected a table"),
        ("base = 'fast'", "neither a file nor one of default, digits, long, paper, photos"),
        ("epochs = ", "not valid TOML"),
    ],
)
def test_mistakes_are_named_with_their_file(tmp_path, text, message):
    with pytest.raises(TorchcapsError, match=message) as error:
        from_text(tmp_path, text)
    assert "mine.toml" in str(error.value)


def test_the_manual_describes_every_key():
    page = (Path(__file__).parents[2] / "docs/training.md").read_text(encoding="utf-8")
    keys = [entry.name for kind in (Recipe, Augmentation, Loss) for entry in fields(kind)]
    assert [key for key in keys if f"{key}`" not in page and f"[{key}]" not in page] == []


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("dims", [1, 2, 3])
def test_long_is_longer_on_any_amount_of_data(model, dims):
    default, long = (read_recipe(name, model, {}).resolve(dims) for name in ("default", "long"))
    for count in (36, 1000, 5000, 60_000):
        assert long.fitted(count).epochs >= 2 * default.fitted(count).epochs
    assert long.fitted(60_000).epochs == long.epochs
    assert read_recipe("long", model, {"epochs": 2}).resolve(dims).fitted(36).epochs == 2
