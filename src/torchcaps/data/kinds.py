"""Which files hold one signal, image or volume, by the number of axes that was asked for."""

import re
from pathlib import Path

from torchcaps.data import medical
from torchcaps.data.pictures import has_image_suffix, is_image_file

NOUNS = {1: "recording", 2: "picture", 3: "volume"}
_SUFFIXES = {
    1: (".npy", *(text + gz for text in (".csv", ".tsv", ".tab", ".txt") for gz in ("", ".gz"))),
    3: (".npy", ".tif", ".tiff", *medical.NIFTI_SUFFIXES, *medical.DICOM_SUFFIXES),
}
_PROSE = re.compile(r"(read_?me|licen[cs]e|notes?|info|sha\d+sums|md5sums?)\b.*txt")


def has_input_suffix(name: str, dims: int) -> bool:
    """Whether a file is named like one input with so many axes."""
    if dims == 2:
        return has_image_suffix(name)
    folded = name.strip().casefold()
    return folded.endswith(_SUFFIXES[dims]) and not _PROSE.fullmatch(folded)


def is_input_file(path: Path, dims: int) -> bool:
    """Whether a file is such an input. Pictures are also known by their first bytes."""
    return is_image_file(path) if dims == 2 else has_input_suffix(path.name, dims)


def dims_advice(files: list[Path], dims: int) -> str:
    """The end of an error about these files, if another `--dims` would read one of them."""
    for path in files:
        if others := [n for n in NOUNS if n != dims and has_input_suffix(path.name, n)]:
            uses = " or ".join(f"as a {NOUNS[other]} with --dims {other}" for other in others)
            return f"; {path.name}{_shape(path)} is read {uses}"
    return ""


def _shape(path: Path) -> str:
    from torchcaps.data.readers.single import declared_shape  # the readers import this module

    return f", of shape {shape}," if (shape := declared_shape(path)) else ""
