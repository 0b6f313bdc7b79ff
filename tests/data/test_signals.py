"""Signals from arrays, tables and files of recordings."""

import numpy as np
import pytest
import torch
from support.datasets import label_names, noise, waves, write_table

from torchcaps import TorchcapsError, TorchcapsWarning
from torchcaps.data import Preprocessing, load_data
from torchcaps.data.inputs import Inputs

SIGNALS, LABELS = waves(12), ["1", "2"] * 6
TIMES = [f"{n * 0.004:g}" for n in range(40)]


def values(data, split="train"):
    return getattr(data, split).images(slice(None))


def assert_holds(data, signals, labels=LABELS):
    expected = load_data((signals, list(labels)), dims=1)
    torch.testing.assert_close(values(data), values(expected))
    assert label_names(data) == list(labels)


def cells(signal):
    return [str(value) for value in signal]


def test_each_channel_is_standardised_by_training_and_never_clipped():
    train = waves(12, 2) * [[1], [500]] + [[0], [1e6]]
    data = load_data({"train": (train, LABELS), "test": (train * [[50], [1]], LABELS)}, dims=1)
    torch.testing.assert_close(values(data).mean((0, 2)), torch.zeros(2))
    torch.testing.assert_close(values(data).std((0, 2), correction=0), torch.ones(2))
    expected = (50 * train[:, 0] - train[:, 0].mean()) / train[:, 0].std()
    torch.testing.assert_close(values(data, "test")[:, 0], torch.tensor(expected).float())


def test_a_runs_preprocessing_implies_dims():
    data = load_data((SIGNALS, LABELS), dims=1)
    again = load_data((SIGNALS, LABELS), preprocessing=data.preprocessing)
    assert again.fingerprint() == data.fingerprint()
    assert torch.equal(values(load_data(data, class_names=["2", "1"])), values(data))
    shorter = load_data((SIGNALS, LABELS), dims=1, image_size=20)
    torch.testing.assert_close(values(load_data(data, image_size=20)), values(shorter))
    with pytest.raises(TorchcapsError, match="dims is 2, but the run's preprocessing has 1"):
        load_data((SIGNALS, LABELS), preprocessing=data.preprocessing, dims=2)


def test_a_class_of_two_stays_in_training():
    data = load_data((SIGNALS, ["a"] * 10 + ["b"] * 2), dims=1).with_validation(0.5, seed=0)
    assert set(label_names(data)) == {"a", "b"}


@pytest.mark.parametrize(
    ("headings", "arrange"),
    [
        (None, lambda n, label, row: [label, *row]),
        (None, lambda n, label, row: [*row, f"{label}.000000e+00"]),
        (None, lambda n, label, row: [n, *row, label]),
        (["label", *TIMES], lambda n, label, row: [label, *row]),
        ([*map(str, range(41))], lambda n, label, row: [*row, label]),
        ([*map("V{}".format, range(1, 42))], lambda n, label, row: [label, *row]),
        (["", *map("X{}".format, range(40)), "y"], lambda n, label, row: [n, *row, label]),
        (["age", "class", *map("t{}".format, range(40))], lambda n, y, row: [n, y, *row]),
        (["rhythm", *map("t{}".format, range(40))], lambda n, label, row: [label, *row]),
        ([*map("t{}".format, range(39, -1, -1)), "y"], lambda n, label, row: [*row[::-1], label]),
        ([*map(str, range(-20, 20)), "label"], lambda n, label, row: [*row, label]),
        (None, lambda n, label, row: [label, *(cell.replace("-", "−") for cell in row)]),
        (["signal", "label"], lambda n, label, row: [" ".join(row), label]),
    ],
)
def test_a_table_has_a_signal_in_each_row(headings, arrange, tmp_path):
    rows = [arrange(str(n), LABELS[n], cells(SIGNALS[n])) for n in range(12)]
    path = write_table(tmp_path / "t.csv", [headings, *rows] if headings else rows)
    assert_holds(load_data(path, dims=1), SIGNALS)


def test_headings_name_channels_splits_and_groups(tmp_path):
    signals = waves(12, 2)
    headings = ["label", "split", "who", *(f"{axis}{n}" for axis in "ab" for n in range(40))]
    rows = [[LABELS[n], "train", f"p{n // 3}", *cells(signals[n].ravel())] for n in range(12)]
    path = write_table(tmp_path / "t.csv", [headings, *rows, ["1", "test", "q", *rows[0][:2:-1]]])
    data = load_data(path, dims=1, group_column="who")
    assert_holds(data, signals)
    assert (len(data.test), len(set(data.train.groups))) == (1, 4)


def test_labels_after_signals_that_are_padded_with_zeros(tmp_path):
    signals = np.pad(SIGNALS, ((0, 0), (0, 3)))
    np.savetxt(tmp_path / "t.csv", np.c_[signals, list(map(int, LABELS))], delimiter=",")
    assert_holds(load_data(tmp_path / "t.csv", dims=1), signals)


def test_a_table_with_a_sample_in_each_row_is_not_read_as_short_signals(tmp_path):
    rows = [[str(n // 4), str(n % 4), *cells(SIGNALS[n, :3]), LABELS[n // 4]] for n in range(12)]
    path = write_table(tmp_path / "t.csv", [["subject", "time", "x", "y", "z", "label"], *rows])
    with pytest.raises(TorchcapsError, match="a sample in each row"):
        load_data(path, dims=1)


def test_labels_that_could_be_at_either_end_must_be_named(tmp_path):
    rows = [[LABELS[n], *cells(SIGNALS[n]), str(n % 3)] for n in range(12)]
    with pytest.raises(TorchcapsError, match=r"label_column.*'1', '42'"):
        load_data(write_table(tmp_path / "t.csv", rows), dims=1)


@pytest.mark.parametrize("padding", ["NaN", "", None])
def test_the_ucr_archive_with_padded_ends(padding, tmp_path):
    signals = [signal[: 10 + 2 * n] for n, signal in enumerate(SIGNALS)]
    ends = [[] if padding is None else [padding] * (32 - len(signal)) for signal in signals]
    rows = [[LABELS[n], *cells(signals[n]), *ends[n]] for n in range(12)]
    train = write_table(tmp_path / "FreezerSmallTrain_TRAIN.tsv", rows, "\t")
    write_table(tmp_path / "FreezerSmallTrain_TEST.tsv", rows[:3], "\t")
    (tmp_path / "README.md").write_text("Freezers")
    data = load_data(tmp_path, dims=1, groups=False)  # The test rows are copies.
    assert_holds(data, signals)
    assert_holds(load_data(train, dims=1, groups=False), signals)
    assert torch.equal(values(data, "test"), values(data)[:3])
    assert "Signals of 10 to 32 samples are resampled to 21; " in data.summary[-1]
    padded = values(load_data(tmp_path, dims=1, groups=False, fit="pad"))
    assert padded.shape == (12, 1, 32)
    assert padded[0, 0, :10].all()
    assert not padded[0, 0, 10:].any()


def test_a_gap_is_an_error_that_names_the_row(tmp_path):
    signals = SIGNALS.copy()
    signals[4, 7] = np.nan
    rows = [[label, *cells(signal)] for label, signal in zip(LABELS, signals, strict=True)]
    with pytest.raises(TorchcapsError, match=r"row 5 has a gap \(NaN\) at sample 8"):
        load_data(write_table(tmp_path / "t.csv", rows), dims=1)
    with pytest.raises(TorchcapsError, match="index 4 has a gap"):
        load_data((signals, LABELS), dims=1)


def write_recordings(root, signals, text, suffix=".csv"):
    for n, signal in enumerate(signals):
        (root / LABELS[n]).mkdir(parents=True, exist_ok=True)
        (root / LABELS[n] / f"{n}{suffix}").write_text(text(signal))
    return root


def lines(signal, form, separator=","):
    samples = np.atleast_2d(signal).T
    each = (separator.join(cells(sample)) for sample in samples)
    return "".join(form.format(row, n=n, t=n / 250) + "\n" for n, row in enumerate(each))


@pytest.mark.parametrize(
    ("channels", "text"),
    [
        (1, lambda s: lines(s, "{}")),
        (1, lambda s: "0\n" + lines(s, "{}")),
        (1, lambda s: "Lead II\n" + lines(s, "{}")),
        (1, lambda s: "mV\n" + lines(s, "{}").replace(".", ",")),
        (1, lambda s: ",0\n" + lines(s, "{n},{}")),
        (1, lambda s: "t,y\n" + lines(s, "{t},{}")),
        (1, lambda s: ",".join(cells(s[0]))),
        (1, lambda s: lines(s, "{t} {}")),
        (2, lambda s: lines(s, "{}")),
        (2, lambda s: "'Elapsed time','I','II'\n'h:mm','mV','mV'\n" + lines(s, "0:0{t},{}")),
        (2, lambda s: "Rate;250\n\nZeit;a;b\n" + lines(s, "{t};{}", ";").replace(".", ",")),
        (3, lambda s: "Time (s),x,y,z,label,note\n" + lines(s, "{t},{},1,ok")),
    ],
)
def test_class_folders_of_recordings(channels, text, tmp_path):
    signals = [signal[:, : 30 + n] for n, signal in enumerate(waves(6, channels))]
    data = load_data(write_recordings(tmp_path, signals, text), dims=1)
    assert_holds(data, signals[::2] + signals[1::2], "111222")


def test_the_summary_says_which_columns_of_recordings_are_used(tmp_path):
    write_recordings(tmp_path, waves(4, 2), lambda s: "time,x,y\n" + lines(s, "{t},{}"))
    assert load_data(tmp_path, dims=1).summary == (
        "Signals, labelled by the names of their folders.",
        "Recordings: channels from the columns 'x', 'y'; not used: 'time'.",
    )
    (tmp_path / "2/9.csv").write_text("time,y,x\n" + lines(waves(1, 2)[0], "{t},{}"))
    with pytest.raises(TorchcapsError, match=r"9\.csv has its channels in the order 'y', 'x'"):
        load_data(tmp_path, dims=1)


def test_later_recordings_must_have_their_channels_in_the_order_of_training(tmp_path):
    def write(folder, headings):
        return write_recordings(folder, waves(4, 2), lambda s: f"{headings}\n" + lines(s, "{}"))

    write(tmp_path / "train", "x,y")
    trained = load_data(tmp_path / "train", dims=1).preprocessing
    run = Preprocessing.from_dict(trained.to_dict())
    assert run == trained and run.channel_names == ("x", "y")
    swapped = write(tmp_path / "test", "y,x")
    for read in (
        lambda: load_data(tmp_path, dims=1),
        lambda: load_data(swapped, preprocessing=run),
        lambda: list(Inputs(swapped, run)),
        lambda: run(next(swapped.rglob("*.csv"))),
    ):
        with pytest.raises(TorchcapsError, match=r"order 'y', 'x', but earlier .* 'x', 'y'"):
            read()
    with pytest.warns(TorchcapsWarning, match="other headings are taken for 'x', 'y'"):
        assert len(list(Inputs(write(tmp_path / "other", "a,b"), run))) == 4


@pytest.mark.parametrize("gap", ["", "NaN", '""'])
def test_a_recording_with_a_gap_is_named_or_skipped(gap, tmp_path):
    write_recordings(tmp_path, SIGNALS[:4], lambda s: lines(s, "{}"))
    (tmp_path / "1/bad.csv").write_text(f"mV\n1\n2\n{gap}\n4\n5\n")
    with pytest.raises(TorchcapsError, match=r"bad\.csv, row 4 has a gap"):
        load_data(tmp_path, dims=1)
    with pytest.warns(TorchcapsWarning, match="skipped 1 signal"):
        assert len(load_data(tmp_path, dims=1, skip_damaged=True).train) == 4


@pytest.mark.parametrize("text", ["t,v\n0,#DIV/0!\n1,5\n2,6\n", "v\n#DIV/0!\n5\n6\n"])
def test_a_flawed_first_sample_is_not_taken_for_a_title(text, tmp_path):
    with pytest.raises(TorchcapsError, match="row 2, column v: '#DIV/0!' is not a number"):
        load_data(write_recordings(tmp_path, SIGNALS[:2], lambda _: text), dims=1)


@pytest.mark.parametrize("suffix", [".npy", ".csv"])
@pytest.mark.parametrize("listed", ["{}{suffix}", "{}"])
def test_a_list_of_recordings(suffix, listed, tmp_path):
    signals = waves(12, 3)
    for n, signal in enumerate(signals):
        (np.save if suffix == ".npy" else np.savetxt)(tmp_path / f"r{n}{suffix}", signal.T)
    rows = [[listed.format(f"r{n}", suffix=suffix), LABELS[n]] for n in range(12)]
    table = write_table(tmp_path / "labels.csv", [["file", "label"], *rows])
    assert_holds(load_data(table, dims=1), signals)
    assert_holds(load_data(tmp_path, dims=1), signals)


@pytest.mark.parametrize("form", ["arrays", "table", "folders"])
def test_a_folder_for_each_split(form, tmp_path):
    for split in ("train", "test"):
        (folder := tmp_path / split).mkdir()
        if form == "arrays":
            np.save(folder / "x.npy", SIGNALS[:2])
            np.save(folder / "y.npy", [1, 2])
        elif form == "table":
            write_table(folder / "data.csv", [[LABELS[n], *cells(SIGNALS[n])] for n in (0, 1)])
        else:
            write_recordings(folder, SIGNALS[:2], lambda s: lines(s, "{}"), ".txt")
    data = load_data(tmp_path, dims=1)
    assert_holds(data, SIGNALS[:2], "12")
    assert torch.equal(values(data, "test"), values(data))


def test_signals_without_the_flag_point_to_it(tmp_path):
    for length in (40, 120):
        rows = [[LABELS[n], *cells(row)] for n, row in enumerate(waves(12, length=length))]
        with pytest.raises(TorchcapsError, match="--dims 1"):
            load_data(write_table(tmp_path / "t.csv", rows))
    with pytest.raises(TorchcapsError, match=r"rows of 40 .*--dims 1"):
        load_data((SIGNALS, LABELS))
    with pytest.raises(TorchcapsError, match=r"0\.csv is read as a signal with --dims 1"):
        load_data(write_recordings(tmp_path / "set", SIGNALS, lambda s: lines(s, "{}")))
    said = load_data((waves(12, length=121), LABELS)).summary[-1]
    assert (
        said == "Rows of 121 values are read as 11×11 images; if they are signals, give --dims 1."
    )


@pytest.mark.parametrize(
    ("signals", "options", "message"),
    [
        (noise(12, 3, 8, 8), {}, r"--dims 1.*shape \(3, 8, 8\)"),
        (SIGNALS, {"image_size": (8, 8)}, "one length"),
        (SIGNALS, {"image_size": 10**9}, "over the limit"),
        (SIGNALS, {"pixel_range": (0, 1)}, "does not apply to signals"),
        (SIGNALS, {"fit": "content"}, "fit must be"),
        (SIGNALS, {"dims": 4}, "dims must be"),
        ([waves(1, 2)[0]] * 11 + [SIGNALS[0]], {}, "index 11 has 1 channels, but index 0 has 2"),
        (np.broadcast_to(0.0, (12, 10**8)), {}, "over the limit of 50,000,000 samples"),
    ],
)
def test_what_cannot_apply_is_refused(signals, options, message):
    with pytest.raises(TorchcapsError, match=message):
        load_data((signals, LABELS), **{"dims": 1, **options})


def test_headings_that_are_numbers_are_no_signal(tmp_path):
    rows = [["kind", *TIMES], *([LABELS[n], *cells(SIGNALS[n])] for n in range(12))]
    indexed = [[str(n - 1) if n else "", *row] for n, row in enumerate(rows)]
    assert_holds(load_data(write_table(tmp_path / "t.csv", indexed), dims=1), SIGNALS)
    with pytest.raises(TorchcapsError, match=r"row 1 could be a signal.*--skip-rows"):
        load_data(path := write_table(tmp_path / "t.csv", rows), dims=1)
    assert_holds(load_data(path, dims=1, skip_rows=1), SIGNALS)
    assert_holds(load_data(path, dims=1, label_column="kind"), SIGNALS)


def test_the_columns_of_a_test_table_are_matched_by_name(tmp_path):
    signals = waves(12, 2)
    rows = [["label", *(f"{axis}{n}" for axis in "ab" for n in range(40))]]
    rows += [[LABELS[n], *cells(signals[n].ravel())] for n in range(12)]
    train = write_table(tmp_path / "train.csv", rows)
    write_table(tmp_path / "test.csv", [row[::-1] for row in rows])
    data = load_data(tmp_path, dims=1)
    assert torch.equal(values(data, "test"), values(data))
    assert_holds(load_data(train, dims=1, channels="b*"), signals[:, 1])
