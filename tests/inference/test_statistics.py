import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from scipy.integrate import trapezoid
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score

from torchcaps.analysis.mistakes import mistakes_in
from torchcaps.cli.figures import show_result
from torchcaps.inference import statistics
from torchcaps.inference.figures import figures
from torchcaps.inference.statistics import accuracy_interval, difference_interval
from torchcaps.tasks import Classification


@pytest.mark.parametrize(("right", "count"), [(174, 300), (0, 10), (10, 10), (1, 1), (1, 2)])
def test_without_groups_the_interval_is_wilsons(right, count):
    correct = np.arange(count) < right
    expected = binomtest(right, count).proportion_ci(method="wilson")
    assert accuracy_interval(correct) == pytest.approx(expected)
    assert accuracy_interval(correct, np.arange(count)) == pytest.approx(expected)


def test_groups_that_agree_count_as_one_case_each():
    groups = np.repeat(np.arange(20), 40)
    assert accuracy_interval(np.ones(800), groups) == pytest.approx(accuracy_interval(np.ones(20)))
    expected = accuracy_interval(np.arange(20) < 15)
    assert accuracy_interval(groups < 15, groups) == pytest.approx(expected, abs=0.03)
    # A mistake never raises the lower end, and equal groups never narrow the interval.
    assert accuracy_interval(np.arange(800) > 0, groups)[0] <= accuracy_interval(np.ones(20))[0]
    halves = np.arange(800) % 2
    assert accuracy_interval(halves, groups) == pytest.approx(accuracy_interval(halves))
    assert accuracy_interval(halves, np.zeros(800)) == pytest.approx(statistics._wilson(0.5, 1))


@pytest.mark.parametrize(("a", "b"), [(3, 1), (0.3, 0.1), (1.9, 0.1), (300, 100)])
def test_intervals_cover_the_truth_when_groups_differ(a, b):
    random, truth, covered, studies = np.random.default_rng(0), a / (a + b), [], []
    for _ in range(3000):
        groups = np.repeat(np.arange(16), random.integers(5, 40, 16))
        one = random.random(len(groups)) < random.beta(a, b, 16)[groups]
        other = random.random(len(groups)) < random.beta(3, 2, 16)[groups]
        low, high = accuracy_interval(one, groups)
        less, more = difference_interval(one * 1.0 - other, groups)
        covered.append([low <= truth <= high, less <= truth - 0.6 <= more])
        studies.append([[one.mean(), high - low], [one.mean() - other.mean(), more - less]])
    assert (np.mean(covered, axis=0) >= 0.92).all()
    # Nor much wider than one that knew how the figure varies between studies. Near 100%, 16 groups
    # leave more doubt than that: as much as 16 right answers do.
    figure, width = np.moveaxis(studies, 2, 0)
    needed = np.maximum(2 * 1.96 * figure.std(0), [1 - accuracy_interval(np.ones(16))[0], 0])
    assert (width.mean(0) <= 1.4 * needed).all(), width.mean(0) / needed


def test_a_difference_is_near_students_and_never_of_no_width():
    differences = np.repeat([1, -1, 0], [60, 30, 410])
    reach = 1.965 * differences.std(ddof=1) / 500**0.5
    assert difference_interval(differences) == pytest.approx((0.06 - reach, 0.06 + reach), abs=1e-3)
    for groups in (None, np.arange(100) // 10):
        low, high = difference_interval(np.zeros(100), groups)
        assert low == -high and 0.01 < high < 0.1
    assert difference_interval([1, 1, 1])[0] < 0 and difference_interval([1]) == (-1, 1)


def test_roc_auc_sensitivity_and_specificity():
    ill = torch.tensor([0.1, 0.4, 0.6, 0.4, 0.8])
    scores, labels = torch.stack([1 - ill, ill], 1), torch.tensor([0, 0, 0, 1, 1])
    found = figures(scores, labels, ["well", "ill"], positive=1)
    assert found["roc_auc"] == found["classes"]["ill"]["roc_auc"] == pytest.approx(4.5 / 6)
    assert (found["positive_class"], found["sensitivity"]) == ("ill", 1 / 2)
    assert found["specificity_interval"] == list(accuracy_interval([1, 1, 0]))
    assert figures(scores, labels, ["well", "ill"], positive=0)["sensitivity"] == 2 / 3
    false, true = statistics.roc_curve(ill, labels == 1)
    assert trapezoid(true, false) == pytest.approx(4.5 / 6)
    alone = figures(scores[:3], labels[:3], ["well", "ill"], positive=1)
    assert alone["roc_auc"] is alone["sensitivity"] is alone["sensitivity_interval"] is None
    several = figures(scores, torch.stack([labels >= 0, labels == 1], 1), ["all", "ill"])
    assert several["roc_auc"] == pytest.approx(4.5 / 6) and "sensitivity" not in several


@pytest.mark.parametrize(
    ("names", "positive"),
    [
        (["cancer", "normal"], None),
        (["1", "7"], None),
        (["true", "yes"], None),
        (["0", "1"], "1"),
        (["-1", "1"], "1"),
        (["False", "True"], "True"),
        (["POSITIVE", "control"], "POSITIVE"),
    ],
)
def test_sensitivity_is_of_a_class_whose_name_says_so(names, positive, capsys):
    labels, said = torch.arange(40) // 20, (torch.arange(40) >= 5).long()
    found = figures(torch.eye(2)[said], labels, names)
    assert found.get("positive_class") == positive
    assert found.get("sensitivity") == (positive and [0.25, 1][names.index(positive)])
    show_result(found | {"split": "test"}, "images")
    title = (
        "Recall" if positive is None else "Sensitivity" if positive == names[0] else "Specificity"
    )
    line = f"{title}: 25% of 20 images of {names[0]} (95% interval 11% to 47%)"
    assert line in capsys.readouterr().out


def test_the_area_of_two_capsules_is_that_of_their_probabilities():
    labels = torch.arange(200) % 2
    lengths = (
        torch.rand(200, 2, generator=torch.Generator().manual_seed(0)) + torch.eye(2)[labels] / 3
    )
    expected = roc_auc_score(labels, lengths[:, 1] / lengths.sum(1))
    assert figures(lengths, labels, "ab")["roc_auc"] == pytest.approx(expected)


def test_ten_thousand_classes_need_no_matrix(capsys):
    names, labels, scores = (
        list(map(str, range(10_000))),
        torch.tensor([1, 7, 7]),
        torch.zeros(3, 10_000),
    )
    scores[:, 9_999] = 1
    tracemalloc.start()
    measured = Classification().metrics(scores, labels, names)
    present = Classification().present(labels, 10_000).numpy()
    mistakes = mistakes_in(scores.numpy(), present, Classification())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6 and measured["confusion_matrix"] is None
    assert mistakes.confusions == [(7, 9_999, 2), (1, 9_999, 1)]
    show_result(figures(scores, labels, names) | {"split": "test"}, "images")
    assert capsys.readouterr().out.split()[-6:] == ["7", "9999", "2", "1", "9999", "1"]


@pytest.mark.parametrize("count", [30, 125, 5000])
def test_no_difference_is_clear_unless_mcnemars_exact_test_says_so(count):
    for wins, losses in [(4, 0), (5, 0), (6, 0), (7, 1), (9, 2), (12, 4), (12, 1), (20, 4)]:
        differences = np.repeat([1, -1, 0], [wins, losses, count - wins - losses])
        is_clear = binomtest(wins, wins + losses).pvalue <= 0.05
        assert (difference_interval(differences)[0] > 0) == is_clear
        assert (difference_interval(-differences)[1] < 0) == is_clear


def test_digits_follow_the_count():
    shown = [statistics.format_percent(0.58333, count) for count in (12, 300, 1000, 10**4, 10**6)]
    assert shown == ["58%", "58%", "58.3%", "58.33%", "58.33%"]
    shown = [statistics.format_percent(share, 300) for share in (0, 1 / 300, 299 / 300, 1, None)]
    assert shown == ["0%", "<1%", ">99%", "100%", "-"]
    assert statistics.format_interval((0.529, 0.631), 300) == "52% to 64%"


def test_training_imports_neither_scipy_nor_scikit_learn():
    program = (
        "import sys, torchcaps.training; sys.exit(bool({'scipy', 'sklearn'} & {*sys.modules}))"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
