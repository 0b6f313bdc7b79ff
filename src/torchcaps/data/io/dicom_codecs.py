"""A plugin for pydicom that decodes with imagecodecs what Pillow cannot.

pydicom's own plugin for lossless and 12-bit JPEG needs a package under the GPL.
"""

from contextlib import suppress
from typing import Any

import numpy as np

_CODECS = {  # by the last number of a transfer syntax
    **dict.fromkeys((51, 57, 70), "jpeg"),
    **dict.fromkeys((80, 81), "jpegls"),
    **dict.fromkeys((90, 91, 201, 202, 203), "jpeg2k"),
}
_SYNTAXES = {f"1.2.840.10008.1.2.4.{number}": codec for number, codec in _CODECS.items()}


def add_plugin(pydicom: Any, syntax: str) -> None:
    """Put it after pydicom's own plugins for this transfer syntax."""
    if is_available(syntax):
        with suppress(ValueError):  # it is there already
            pydicom.pixels.get_decoder(syntax).add_plugin("torchcaps", (__name__, "decode_frame"))


def is_available(syntax: str) -> bool:
    return syntax in _SYNTAXES


def decode_frame(data: bytes, runner: Any) -> bytes:
    import imagecodecs  # slow to import

    codec, is_colour = _SYNTAXES[runner.transfer_syntax], runner.samples_per_pixel > 1
    # Two equal colour spaces leave the conversion to pydicom, which knows the true one.
    spaces = {"colorspace": "RGB", "outcolorspace": "RGB"} if is_colour and codec == "jpeg" else {}
    pixels: np.ndarray = getattr(imagecodecs, f"{codec}_decode")(data, **spaces)
    if is_colour:
        runner.set_option("planar_configuration", int(pixels.shape[-1] != runner.samples_per_pixel))
    if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):  # JPEG 2000 undoes these
        runner.set_option("photometric_interpretation", "RGB")
    return pixels.astype(runner.pixel_dtype).tobytes()
