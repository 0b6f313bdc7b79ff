"""affNIST's MATLAB files: a struct `affNISTdata` with `image` [pixels, N] and `label_int`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from torchcaps.data import axes, labels, limits
from torchcaps.data.listing import Listing, suffix
from torchcaps.data.manifest import Manifest, Manifests, Stack, array_chunks
from torchcaps.data.request import Request
from torchcaps.data.sources.layouts import ARRAYS, numbered_files, register_layout
from torchcaps.data.spool import Spool
from torchcaps.errors import TorchcapsError
from torchcaps.messages import reading


@register_layout(rank=ARRAYS)
def affnist_files(listing: Listing, request: Request) -> Manifests | None:
    """One `.mat` file, or a folder's; numbered ones are joined."""
    return numbered_files(listing, [f for f in listing.files if suffix(f) == ".mat"], _joined)


def _joined(files: Sequence[Path]) -> Manifest:
    spool, answers = Spool(), list[str]()
    for path in files:
        images, found = _load(path)
        if answers and images.shape[1:] != spool.shape(0)[1:]:
            raise TorchcapsError(f"{path} has images of another size than {files[0].name}")
        for chunk in array_chunks(images):
            spool.append(chunk)
        answers += [found.names[code] for code in found.values]
    return Manifest(
        title=str(files[0]),
        inputs=Stack(len(answers), spool.__iter__, files=files),
        labels=labels.from_names(answers),
        notes=("Images and labels from the struct affNISTdata of MATLAB files.",),
    )


def _load(path: Path) -> tuple[np.ndarray, labels.Labels]:
    from joblib.externals import loky  # both are slow to import
    from scipy.io import loadmat, matlab

    with reading(path), path.open("rb") as file:
        limits.check_bytes(path, path.stat().st_size, streamed=False)
        if matlab.matfile_version(file)[0] == 2:
            raise TorchcapsError(f"{path} is a MATLAB 7.3 file; save it with -v7")
        try:  # in another process, since some damaged files make SciPy crash
            submit = loky.get_reusable_executor(1).submit
            content = submit(loadmat, path.absolute(), variable_names=["affNISTdata"]).result()
        except (loky.BrokenProcessPool, MemoryError) as error:
            raise TorchcapsError(f"{path} is damaged, or too large for SciPy to read") from error
    record = content.get("affNISTdata", np.zeros(0))
    if record.size != 1 or not {"image", "label_int"} <= set(record.dtype.names or ()):
        raise TorchcapsError(f"{path} has no struct affNISTdata with image and label_int")
    images, answers = record["image"].item().T, record["label_int"].item().ravel()
    axes.check_numeric(images.dtype, path)
    limits.check_array(path, images.shape, images.itemsize, streamed=False)
    if len(images) != len(answers):
        raise TorchcapsError(f"{path} has {len(images):,} images but {len(answers):,} labels")
    return images, labels.from_array(answers, path)
