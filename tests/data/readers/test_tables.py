import gzip
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.datasets import as_bytes, label_names, noise, pixel_rows, save_picture, write_table

from torchcaps import TorchcapsError, TorchcapsWarning
from torchcaps.data import load_data
from torchcaps.data.io.table import parse_numbers

IMAGES = noise(3, 4, 4)
PIXELS = pixel_rows(IMAGES, [3, 1, 2])


@pytest.fixture
def load(tmp_path):
    """Load a table that lies above images/a.png, b.png and c.png."""
    for name, image in zip("abc", IMAGES, strict=True):
        save_picture(tmp_path / "images" / f"{name}.png", image)

    def load(text, encoding="utf-8", **options):
        (tmp_path / "t.csv").write_bytes(text.encode(encoding))
        return load_data(tmp_path / "t.csv", **options)

    return load


def text_of(rows, separator=","):
    return "".join(separator.join(row) + "\n" for row in rows)


def cells(change):
    return [PIXELS[0], *([row[0], *map(change, row[1:])] for row in PIXELS[1:])]


@pytest.mark.parametrize(
    "text",
    [
        "file,label\nimages/a.png,cat\nimages/b.png,sea lion\nimages/c.png,cat",
        "a.png\tcat\r\nb.png\tsea lion\r\nc.png\tcat\r\n",
        "\ufeffsep=;\nPets, March;;\n;;\nBild;Art;\na.png;cat;\n;;\nb.png;sea lion;\nc.png;cat;\n",
        "Label,pets\n,Class ,size,Image\n0, cat ,1,A.PNG\n1,sea lion,2,b.png\n2,cat,3,c.png\n",
        "id,breed\na,cat\nb,sea lion\nc,cat\n",
        'path label\n.\\images\\a.png cat\nC:\\me\\images\\b.png  "sea lion"\nc.png cat\n',
        "image,sea lion,cat\na.png,0,1\nb.png,TRUE,\nc.png,0.0,1.0\n",
        "file,label\na.png,cat\nfile,label\nb.png,sea lion\nc.png,cat\n",
    ],
)
def test_lists_of_files_as_people_save_them(load, text):
    data = load(text)
    assert (label_names(data), data.multi_label) == (["cat", "sea lion", "cat"], False)
    assert (as_bytes(data.train)[:, 0] == IMAGES).all()


def test_a_heading_keeps_its_signs(load):
    assert label_names(load("file,C,C#\na.png,1,0\nb.png,0,1")) == ["C", "C#"]


def test_a_label_y_is_no_heading(load):
    assert label_names(load("id,ill\na,n\nb,y\nc,n")) == ["n", "y", "n"]


def test_encodings(load):
    text = "file,label\na.png,é\nb.png,ß\n"
    for encoding in ("utf-8-sig", "utf-16", "utf-32"):
        assert label_names(load(text, encoding)) == ["é", "ß"]
    for encoding in ("utf-16-le", "utf-16-be"):
        assert label_names(load("\ufeff" + text, encoding)) == ["é", "ß"]
        with pytest.raises(TorchcapsError, match="UTF-8"):
            load(text, encoding)
    with pytest.warns(TorchcapsWarning, match="Windows-1252"):
        assert label_names(load(text, "cp1252")) == ["é", "ß"]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("file,label\na.png,x;y\nb.png,y\nc.png,", {}),
        ("a.png,x | y\nb.png,y\nc.png,", {}),
        ('file,label\na.png,"x, y"\nb.png,y\nc.png,', {}),
        ("file;label\na.png;x,y\nb.png;y\nc.png;", {}),
        ("file,tags\na.png,x y\nb.png,y\nc.png,", {}),
        ("file,label\na.png,x y\nb.png,y\nc.png,", {"multi_label": True}),
        ("file,label\na.png,x y\nb.png,y\nc.png,", {"class_names": ["x", "y", "z"]}),
        ("file,label\na.png,\"['x', 'y']\"\nb.png,['y']\nc.png,[]", {}),
        ("file,label1,label2\na.png,x,y\nb.png,y,\nc.png,,", {}),
        ("file,x,y \na.png,1,1\nb.png,0,1\nc.png,0,0", {}),
        ("file,x,w,y\na.png,1,5,1\nb.png,0,6,1\nc.png,0,7,0", {"label_column": "x,y"}),
        ("file,label\na.png,x\nb.png,y\na.png,y\nc.png,", {"multi_label": True}),
    ],
)
def test_several_labels(load, text, options):
    data = load(text, **options)
    assert data.multi_label and label_names(data) == ["x+y", "y", ""]


def test_pairs_of_labels_are_not_taken_for_names(load):
    assert label_names(load("file,labels\na.png,3 7\nb.png,1 3")) == ["3+7", "1+3"]
    with pytest.raises(TorchcapsError, match="'u v' could be one label or several"):
        load("a.png,u v\nb.png,v w\nc.png,w u")


def test_many_columns_of_classes_are_not_pixels(load):
    rows = [["id", *(f"k{letter}" for letter in "abcdefghijklmnop")], ["b", *"0" * 15, "1"]]
    assert label_names(load(text_of(rows))) == ["kp"]


def test_names_with_commas_and_spaces_stay_whole(load):
    names = ["red fox", "red panda", "tench, Tinca tinca"]
    text = "".join(f'{file}.png,"{name}"\n' for file, name in zip("abc", names, strict=True))
    assert label_names(load(text)) == names
    assert label_names(load("a.png,x;y\nb.png,y", multi_label=False)) == ["x;y", "y"]


def test_numbers_are_one_label_however_they_are_written(load):
    with pytest.warns(TorchcapsWarning, match="'3,00', '3E\\+00', '３'"):
        assert label_names(load("a.png;3,00\nb.png;3E+00\nc.png;３")) == ["3"] * 3


def test_labels_that_may_be_missing_are_pointed_out(load):
    with pytest.warns(TorchcapsWarning, match="row 5: 'unsure'"):
        load(text_of([*PIXELS, ["unsure", *PIXELS[1][1:]]]))
    with pytest.warns(TorchcapsWarning, match=r"x\. as x"):
        load("a.png,x\nb.png,x.")
    with pytest.warns(TorchcapsWarning, match="row 2: 'NA'"):
        load("a.png,x\nb.png,NA")
    with pytest.warns(TorchcapsWarning, match="row 3 has no label"):
        assert label_names(load("file,u,v\na.png,1,0\nb.png,0,0")) == ["u", ""]


def test_a_picture_listed_twice_is_pointed_out(load):
    with pytest.warns(TorchcapsWarning, match="rows 1 and 3"):
        assert label_names(load("a.png,x\nb.png,y\na.png,y")) == ["x+y", "y"]


def test_a_column_of_splits_keeps_test_images_out_of_training(load):
    for text in (
        "file,label,split\na.png,3,train\nb.png,1,Train\nc.png,3,TEST",
        text_of(
            [*row, split]
            for row, split in zip(
                pixel_rows(IMAGES, [3, 1, 3]), ("set", "train", "train", "test"), strict=True
            )
        ),
    ):
        data = load(text)
        assert (label_names(data), label_names(data, "test")) == (["3", "1"], ["3"])
        assert (as_bytes(data.test)[0] == IMAGES[2]).all()


def test_a_table_for_each_split(tmp_path):
    for split, image in zip(("train", "test"), IMAGES, strict=False):
        save_picture(tmp_path / f"{split}_images" / "1.png", image)
        write_table(tmp_path / f"{split}.csv", [["image", "label"], ["1.png", "x"]])
    write_table(tmp_path / "sample_submission.csv", [["image", "label"], ["1.png", "?"]])
    data = load_data(tmp_path)
    assert (as_bytes(data.train)[0] == IMAGES[0]).all()
    assert (as_bytes(data.test)[0] == IMAGES[1]).all()
    with pytest.raises(TorchcapsError, match=r"row 1: '1\.png' could be"):
        load_data(write_table(tmp_path / "all.csv", [["1.png", "x"]]))


@pytest.mark.parametrize(
    "text",
    [
        text_of(PIXELS),
        text_of(PIXELS[1:], "\t"),
        text_of([*row[1:], row[0]] for row in PIXELS[1:]),
        text_of(row[::-1] for row in PIXELS),
        text_of([["Digits"], [""], *PIXELS[:2], [""] * 17, *PIXELS[2:]], ";"),
        text_of([["", "target", *map(str, range(16))], *(["9", *row] for row in PIXELS[1:])]),
        text_of([list(map(str, range(17))), *PIXELS[1:]]),
        text_of([["animal", *PIXELS[0][1:]], *PIXELS[1:]]),
        text_of(cells(lambda cell: str(int(cell) / 255))),
        text_of(cells(lambda cell: str(int(cell) / 255).replace(".", ",")), ";"),
        text_of(([f"{int(cell):.18e}" for cell in row] for row in PIXELS[1:]), " "),
    ],
)
def test_tables_of_pixels_as_people_save_them(load, text):
    data = load(text)
    assert (data.class_names, label_names(data)) == (("1", "2", "3"), ["3", "1", "2"])
    assert (as_bytes(data.train)[:, 0] == IMAGES).all()


def test_rows_that_are_not_grey_squares(load):
    assert (
        as_bytes(load(text_of(PIXELS), image_size=(2, 8)).train) == IMAGES.reshape(3, 1, 2, 8)
    ).all()
    colour = noise(2, 4, 4, 3)
    with pytest.raises(TorchcapsError, match="channels_last"):
        load(text_of(pixel_rows(colour, "ab")))
    data = load(text_of(pixel_rows(colour, "ab")), channels_last=True)
    assert (as_bytes(data.train) == colour.transpose(0, 3, 1, 2)).all()


def test_a_kaggle_folder_with_an_unlabelled_test_table(tmp_path):
    (tmp_path / "train.csv.gz").write_bytes(gzip.compress(text_of(PIXELS).encode()))
    write_table(tmp_path / "test.csv", [row[1:] for row in PIXELS])
    with pytest.warns(TorchcapsWarning, match=r"test\.csv has no labels"):
        data = load_data(tmp_path)
    assert (data.test, data.train.name(0), len(data.train)) == (None, "row 2", 3)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no rows of data"),
        ("file,label\n", "no rows of data"),
        ("a.png\nb.png", "no column of labels"),
        ("name,age\nAl,3", "row 2: there is no image 'Al'"),
        ("height,age\n2,3", "neither a column of image files nor"),
        ("file,label\na.png,x\n\nz.png,y", "row 4: there is no image 'z.png'"),
        ("file,label\noops,x\na.png,x\nb.png,y", "row 2: there is no image 'oops'"),
        ("file,label\nother/a.png,x", "no image 'other/a.png'"),
        ("file,label\na.png,\nb.png,y", "row 2 has no label"),
        ("a.png\nb.png,y\nc.png,y", "row 1 has no label"),
        ("file,label\na.png,x\nb.png,#N/A", "row 3.*missing value"),
        ("file,label\na.png,x\nb.png,y,z", "row 3 has 3 cells"),
        ('file,label\na.png,"x\nb.png,y', "row 2.*several lines"),
        ("file,label\na.png,x y\nb.png,y\nc.png,x", "one label or several.*multi_label"),
        ("file,kind,colour\na.png,x,y", "label_column.*'kind', 'colour'"),
        ("file,label,split\na.png,x,holdout", "row 2.*'holdout'"),
        (text_of([*PIXELS, ["1", *"0" * 15]]), "row 5, column pixel15: the pixel is missing"),
        (text_of([*PIXELS, ["1", "0", "x", *"0" * 14]]), "row 5, column pixel1: 'x' is not"),
        (text_of([*PIXELS, ["1", "nan", *"0" * 15]]), "row 5, column pixel0: the pixel is missing"),
        (text_of([PIXELS[0], ["1", *"?" * 16], *PIXELS[1:]]), "row 2, column pixel0"),
        (text_of(row[1:] for row in PIXELS), "no column of labels"),
        (text_of(np.ones((3, 17), int).astype(str)), "label_column"),
        (text_of([*PIXELS, ["Total", *"9" * 16]]), "row 5 looks like a row of totals"),
        ("file,u,v\na.png,1,0\nb.png,0,1\nc.png,1,?", "row 4, column v: expected 0 or 1"),
        ("file,label\na.png,x\0y\n", "zero byte"),
        ("PK\3\4...", "workbook"),
    ],
)
def test_faults_are_named_with_their_row(load, text, cause):
    with pytest.raises(TorchcapsError, match=rf"t\.csv.*{cause}"):
        load(text)


def test_the_label_column_can_be_named_or_numbered(load):
    text = "file,kind,Fur Colour\na.png,x,red\nb.png,y,grey"
    for column in ("fur colour", "3"):
        assert label_names(load(text, label_column=column)) == ["red", "grey"]
    with pytest.raises(TorchcapsError, match="no single column 'size'; it has 'file'"):
        load(text, label_column="size")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("names", [("€", "“x”"), ("±µ°", "½×§"), ("Käfer", "Möwe"), ("é", "ßx")])
def test_short_tables_in_every_encoding(load, encoding, names):
    warnings.filterwarnings("ignore", ".*read as Windows-1252")
    assert label_names(load("a.png;{}\nb.png;{}\n".format(*names), encoding)) == list(names)


@pytest.mark.parametrize("ending", [".png", ""])
def test_a_missing_file_is_not_replaced_by_another_splits(tmp_path, ending):
    for name, image in zip(("train/0", "train/1", "test/1"), IMAGES, strict=True):
        save_picture(tmp_path / f"{name}.png", image)
    rows = [[f"{n}{ending}", "xy"[n], split] for split in ("train", "test") for n in (0, 1)]
    path = write_table(tmp_path / "t.csv", [["file", "label", "split"], *rows])
    with pytest.raises(TorchcapsError, match=r"row 4: there is no image '0.*in the test folder"):
        load_data(path)
    with pytest.warns(TorchcapsWarning, match="skipped 1"):
        assert (as_bytes(load_data(path, skip_damaged=True).test) == IMAGES[2]).all()


def test_a_column_of_splits_may_divide_one_folder(tmp_path):
    for name, image in zip(("train/0", "train/1", "test/7"), IMAGES, strict=True):
        save_picture(tmp_path / f"{name}.png", image)
    rows = [["file", "label", "split"], ["0.png", "x", "train"], ["1.png", "x", "test"]]
    assert (as_bytes(load_data(write_table(tmp_path / "t.csv", rows)).test) == IMAGES[1]).all()


def test_rows_are_skipped_as_asked_and_keep_their_numbers(load):
    text = "Checked against a.png,yes\n\nfile,label\na.png,x\nb.png,y\n"
    assert label_names(load(text, skip_rows=1)) == ["x", "y"]
    with pytest.raises(TorchcapsError, match="row 6 has no label"):
        load(text + "c.png,\n", skip_rows=2)
    with pytest.raises(TorchcapsError, match="0 or more"):
        load(text, skip_rows=-1)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    values=st.lists(st.none() | st.floats(-1e30, 1e30), min_size=1, max_size=8),
    form=st.sampled_from(["{!r}", "{:.18e}", " {:.5f} "]),
    decimal=st.sampled_from(".,"),
    missing=st.sampled_from(["", "NaN", "n/a", "?"]),
)
def test_numbers_are_those_that_python_reads(values, form, decimal, missing):
    texts = [None if value is None else form.format(value) for value in values]
    row = [missing if text is None else text.replace(".", decimal) for text in texts]
    expected = [np.nan if text is None else float(text) for text in texts]
    for count in (1, 5000):  # NumPy reads few cells, and pandas many
        np.testing.assert_array_equal(parse_numbers([row] * count, str), [expected] * count)
