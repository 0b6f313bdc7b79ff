"""A table that is one recording: what is read from it, and what is refused."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.datasets import write_table

from torchcaps import TorchcapsError
from torchcaps.data import load_data
from torchcaps.data.io.formats import read_file
from torchcaps.data.request import Request

X, Y = np.random.default_rng(0).normal(0, 50, (2, 64)).round(3)


def lines(form):
    return "".join(
        form.format(x=x, y=y, n=n, t=n / 64, ms=4 * n, wrap=n % 16, unix=15 * 10**11 + 8 * n) + "\n"
        for n, (x, y) in enumerate(zip(X, Y, strict=True))
    )


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "r.csv").write_text(text, encoding="utf-8")
        return read_file(tmp_path / "r.csv", Request(dims=1, **options))

    return read


@pytest.mark.parametrize(
    ("text", "names", "units", "rate"),
    [
        ("time,Lead I\n" + lines("{t:.6f},{x}"), ("leadi",), (), 64),
        ("time,CH1\ns,mV\n" + lines("{t},{x}"), ("ch1",), ("mV",), 64),
        ("Time (ms),x (µV)\n" + lines("{ms},{x}"), ("xμv",), ("µV",), 250),
        ("time_ms,x\n" + lines("{ms},{x}"), ("x",), (), 250),
        ("timestamp,x\n" + lines("{unix},{x}"), ("x",), (), 125),
        ("time,x\n" + lines("2024-01-01T10:00:00.{ms:03},{x}"), ("x",), (), 250),
        ("time,x\n" + lines("{ms},{x}"), ("x",), (), None),
        ("Time (min),x\n" + lines("{t},{x}"), ("x",), (), None),
        ("sample,x\n" + lines("{n},{x}"), ("x",), (), None),
        ("Subject,Ann\nt,x\n" + lines("{t},{x}"), ("x",), (), 64),
        (lines("{t},{x}"), (), (), None),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_recording_keeps_what_its_file_states(read, text, names, units, rate):
    sample = read(text)
    assert np.array_equal(sample.values, [X])
    assert (sample.channel_names, sample.units, sample.rate) == (names, units, rate)


def test_uneven_times_give_no_rate(read):
    sample = read("time,x\n" + lines("{t},{x}") + "9,0\n")
    assert sample.rate is None and "uneven" in sample.caveats[0]


def test_short_headings_are_channels_unless_they_count(read):
    assert read("T,N,NO,CO\n" + lines("{x},{y},{x},{y}")).channel_names == ("t", "n", "no", "co")
    assert read("x,N,T\n" + lines("{x},{wrap},{t}")).channel_names == ("x",)


def test_one_column_of_decimal_commas_below_settings(read):
    text = "Name,\nSample Rate,64 hertz\n\nUnit,µV\n" + lines("{x:.3f}").replace(".", ",")
    assert np.array_equal(read(text).values, [X])


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (lines("{x},{y},{unix}"), {"channels": "1,2"}),
        (lines("{wrap},{x},{y}"), {"channels": "2,3"}),
        (
            f"Points,64,,0,{X[0]},{Y[0]}\nSource,CH1,,1,{X[1]},{Y[1]}\n"
            + lines(",,,{n},{x},{y}").split("\n", 2)[2],
            {"channels": "5,6"},
        ),
        (
            "t,e1,e2,note\n" + lines("{t},{x},{y},").replace("\n0.5,", "\n0.49,,,blink\n0.5,"),
            {"channels": "e*"},
        ),
        ("64,2\nx,y\n" + lines("{x},{y}"), {"skip_rows": 1}),
    ],
    ids=["clock", "counter", "settings beside", "events", "settings above"],
)
def test_an_open_layout_is_refused_and_the_flags_settle_it(read, text, options):
    with pytest.raises(TorchcapsError, match=r"--channels.*--skip-rows.*starts with row 1: "):
        read(text)
    assert np.array_equal(read(text, **options).values, [X, Y])


def test_channels_come_in_the_order_that_is_asked(read):
    text = "time,x,y\n" + lines("{t},{x},{y}")
    sample = read(text, channels="Y,x")
    assert np.array_equal(sample.values, [Y, X]) and sample.rate == 64
    with pytest.raises(TorchcapsError, match="no single column 'z'; it has 'time', 'x', 'y'"):
        read(text, channels="z")


def test_skip_rows_is_for_the_recordings_and_not_for_their_list(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.csv").write_text("64\n" + lines("{x}"))
    path = write_table(tmp_path / "labels.csv", [["a.csv", "p"], ["b.csv", "q"]])
    data = load_data(path, dims=1, skip_rows=1)
    assert (data.class_names, data.preprocessing.shape) == (("p", "q"), (1, 64))


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    separator=st.sampled_from(",;\t| "),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    title=st.sampled_from(["", "Bearing\n", "Bearing\n\n"]),
    headings=st.sampled_from(["", "time x y\n", "time x y\ns mV mV\n"]),
    decimal=st.sampled_from(".,"),
)
def test_recordings_round_trip(separator, encoding, ending, title, headings, decimal):
    text = (title + headings + lines("{t} {x} {y}")).replace(" ", separator).replace("\n", ending)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "r.csv")
        path.write_bytes(
            text.replace(".", decimal if separator in ";\t|" else ".").encode(encoding)
        )
        assert np.array_equal(read_file(path, Request(dims=1)).values, [X, Y])
