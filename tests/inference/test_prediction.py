import weakref

import numpy as np
import pytest
import torch
from PIL import Image
from support.drawings import drawn
from support.networks import narrow
from support.runs import bars, train_tiny

from torchcaps import TorchcapsError, TorchcapsWarning, load
from torchcaps.data import Preprocessing, load_data
from torchcaps.inference import predict, write_csv

SHIPPED = "ar-capsnet-small.mnist"


def scores(results):
    return torch.tensor([list(result["scores"].values()) for result in results])


def test_thin_pen_digits_are_read_with_the_fit_that_the_warning_suggests(recwarn):
    on_paper = [drawn(digit) for digit in range(10)]
    results = predict(SHIPPED, on_paper, fit="content")
    assert [result["label"] for result in results] == list("0123456789")
    predict(SHIPPED, load_data("mnist-sample").test.images(slice(100)))
    assert not recwarn
    for invert, cause in (False, "dark on light"), (True, "off-centre"):
        with pytest.warns(TorchcapsWarning, match=f"{cause}.* and 5 more.*--fit content") as said:
            predict(SHIPPED, on_paper, invert=invert, batch_size=4)
        assert len(said) == 1


def test_a_run_that_learned_off_centre_marks_is_not_told_to_centre_them(tmp_path, recwarn):
    images, labels = bars(side=28)
    predict(train_tiny(tmp_path, data=(images, labels), epochs=1), images)
    assert not recwarn
    with pytest.warns(TorchcapsWarning, match="off-centre"):
        predict(SHIPPED, images)


def test_a_fit_replaces_the_runs_for_one_call():
    model = narrow("cnn", (1, 12, 12), 3).eval()
    picture = Image.fromarray(np.hstack(bars(2)[0]))
    cropped = model(Preprocessing((1, 12, 12), fit="crop")(picture)[None]).scores
    torch.testing.assert_close(scores(predict(model, picture, fit="crop")), cropped)
    assert not torch.allclose(scores(predict(model, picture)), cropped)
    with pytest.raises(TorchcapsError, match="fit must be one of"):
        predict(narrow("cnn", (1, 40), 3), np.zeros(40), fit="content")


def test_nineteen_in_twenty_validation_images_are_familiar(tmp_path):
    validation = bars(40, seed=1)
    run = train_tiny(tmp_path, "capsule-head", {"train": bars(), "validation": validation})
    assert sum(result["familiar"] for result in predict(run, validation[0], batch_size=7)) == 38
    [noise] = predict(run, np.random.default_rng(0).random((12, 12)))
    assert noise["familiar"] is False and noise["familiarity"] < run.familiarity_threshold
    model = load(run)
    model.familiarity_threshold = None
    assert predict(model, validation[0][0])[0]["familiar"] is None


def test_a_csv_keeps_no_rows_and_a_failure_spares_the_earlier_file(tmp_path):
    class Result(dict):
        pass

    def results(count, error=None):
        alive = weakref.WeakValueDictionary()
        for index in range(count):
            alive[index] = result = Result(path=f"é{index}", label="a", score=1.0, scores={})
            assert len(alive) <= 2
            yield result
        if error:
            raise error

    (link := tmp_path / "link.csv").symlink_to("target.csv")
    write_csv(results(50), link)
    with pytest.raises(TorchcapsError, match="damaged"):
        write_csv(results(3, TorchcapsError("damaged")), link)
    lines = (tmp_path / "target.csv").read_text(encoding="utf-8-sig").splitlines()
    assert (len(lines), lines[-1]) == (51, '"é49","a",1.0')
    assert link.is_symlink() and len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("shape", [(100, 784), (100, 28, 28), (100, 28, 28, 1)])
def test_an_array_of_many_is_read_as_train_reads_it(shape):
    digits = load_data("mnist-sample").test.images(slice(100))
    results = predict(SHIPPED, (255 * digits).round().reshape(shape).numpy())
    torch.testing.assert_close(scores(results), load(SHIPPED)(digits).scores)


def test_damaged_pictures_are_named_at_once_or_skipped(tmp_path):
    model = narrow("cnn", (1, 12, 12), 3)
    for index, image in enumerate(bars(7)[0]):
        Image.fromarray(image).save(path := tmp_path / f"{index}.png")
        if index % 2:
            path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(TorchcapsError, match=r"1\.png.*3\.png.*5\.png"):
        predict(model, tmp_path, batch_size=1)
    with pytest.warns(TorchcapsWarning, match=r"1\.png.*3\.png.*5\.png") as said:
        results = predict(model, tmp_path, skip_damaged=True, batch_size=3)
    assert len(said) == 1 and [result["path"][-5] for result in results] == list("0246")
    torch.testing.assert_close(scores(results), scores(predict(model, bars(7)[0][::2])))


def test_a_remark_on_many_files_is_made_once(tmp_path):
    pages = list(map(Image.fromarray, bars(2)[0]))
    for index in range(5):
        pages[0].save(tmp_path / f"{index}.tif", save_all=True, append_images=pages[1:])
    with pytest.warns(TorchcapsWarning, match="only the first") as said:
        assert len(predict(narrow("cnn", (1, 12, 12), 3), tmp_path, batch_size=2)) == 5
    assert len(said) == 1


def test_signals_get_an_answer_for_each_row_and_volumes_for_each_file(tmp_path):
    random, table = np.random.default_rng(0), tmp_path / "beats.csv"
    signals, model = random.normal(size=(3, 40)).astype(np.float32), narrow("cnn", (1, 40), 3)
    np.savetxt(table, signals, delimiter=",")
    results = predict(model, table)
    assert [(each["path"], each["row"]) for each in results] == [
        (str(table), f"row {number}") for number in (1, 2, 3)
    ]
    expected = model.eval()(torch.tensor(signals)[:, None]).scores
    torch.testing.assert_close(scores(results), expected)
    volumes, model = random.random((2, 8, 8, 8), np.float32), narrow("cnn", (1, 8, 8, 8), 3)
    for index, volume in enumerate(volumes):
        np.save(tmp_path / f"{index}.npy", volume)
    results = predict(model, sorted(tmp_path.glob("*.npy")))
    expected = model.eval()(torch.tensor(volumes)[:, None]).scores
    torch.testing.assert_close(scores(results), expected)


def test_large_volumes_pass_a_few_at_a_time():
    model, sizes = narrow("pooled-head", (1, 128, 128, 128), 2), []
    model.register_forward_pre_hook(lambda _, given: sizes.append(len(given[0])))
    assert len(predict(model, np.zeros((3, 4, 4, 4), np.uint8))) == 3 and sizes == [2, 1]
