"""A PNG for each input, with its evidence laid over it."""

import os
import re
import textwrap
from collections.abc import Sequence
from itertools import count
from pathlib import Path, PureWindowsPath

import matplotlib
import torch
from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from torchcaps import files
from torchcaps.analysis.attribution import VOTES, trace_evidence
from torchcaps.analysis.drawing import draw
from torchcaps.analysis.inference import array
from torchcaps.errors import TorchcapsError
from torchcaps.messages import printable
from torchcaps.models import Classifier

_WIDTHS = {1: 896, 2: 448, 3: 896}
_LEAST_WIDTH = 448
_LINE = 18  # Pixels.


class Explainer:
    """Writes `NAME.evidence.png` into a folder, with a number added where that name is taken.

    No file is ever replaced, so the folder may be that of the inputs.
    """

    def __init__(self, folder: files.PathLike) -> None:
        self.folder = Path(folder)
        with files.writing(self.folder):
            if self.folder.exists() and not self.folder.is_dir():
                raise TorchcapsError(f"{self.folder} is a file: name a folder for the pictures")
            self.folder.mkdir(parents=True, exist_ok=True)
        if not os.access(self.folder, os.W_OK):
            raise TorchcapsError(f"cannot write into {self.folder}: it is not writable")
        # Pillow's own font has hardly more than ASCII.
        font = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
        self._font = ImageFont.truetype(font, 13)
        self._repeats: dict[str, int] = {}

    def write(
        self,
        model: Classifier,
        images: Tensor,
        names: Sequence[object],
        classes: Tensor | Sequence[int] | None = None,
    ) -> list[Path]:
        """Explains a class of each of a batch of preprocessed inputs; by default the answer."""
        if len(images) == 0:
            return []
        chosen = None if classes is None else torch.as_tensor(classes, device="cpu")
        found, paths = trace_evidence(model, images, chosen), []
        method = "exact shares of the votes" if found.method == VOTES else found.method
        for row, (image, name) in enumerate(zip(array(images), names, strict=True)):
            label = printable(model.class_names[found.classes[row]])
            lines = [
                f"{label[:200]} (score {found.scores[row]:.2f})",
                f"Evidence by {method}: orange for, blue against",
            ]
            picture = self._captioned(draw(image, _WIDTHS[image.ndim - 1], found, row), lines)
            text = PngInfo()
            text.add_itxt("Source", printable(name))
            text.add_itxt("Description", "\n".join(lines))
            with files.replacing(path := self._free_path(str(name))) as temporary:
                picture.save(temporary, "PNG", pnginfo=text, compress_level=3)
            paths.append(path)
        return paths

    def _captioned(self, picture: Image.Image, lines: list[str]) -> Image.Image:
        lines = [*textwrap.wrap(lines[0], 50), *lines[1:]]
        size = max(picture.width, _LEAST_WIDTH), picture.height + _LINE * len(lines) + 10
        sheet = Image.new("RGB", size, "white")
        sheet.paste(picture, ((sheet.width - picture.width) // 2, 0))
        for index, line in enumerate(lines):
            place = (6, picture.height + 5 + _LINE * index)
            ImageDraw.Draw(sheet).text(place, line, "black", self._font)
        return sheet

    def _free_path(self, name: str) -> Path:
        """Only letters, digits, `-` and `_` of the name's last part are kept."""
        last = re.sub(r"\.[A-Za-z]\w{1,4}(\.gz)?$", "", PureWindowsPath(name).name)
        stem = re.sub(r"[^\w-]+", "_", last).strip("_-")[-50:] or "input"
        if re.fullmatch(r"con|prn|aux|nul|(com|lpt)\d", stem, re.IGNORECASE):  # Windows' devices.
            stem += "_"
        for number in count(self._repeats.get(stem, 1)):
            path = self.folder / f"{stem}{f'-{number}' if number > 1 else ''}.evidence.png"
            if not os.path.lexists(path):
                break
            self._repeats[stem] = number + 1
        return path
