"""The data sets that have a name: one in the package, the others downloaded once."""

import hashlib
import os
import shutil
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import pooch
from filelock import FileLock

from torchcaps.data.io.streams import unpacked
from torchcaps.data.manifest import Manifests
from torchcaps.data.sources import cifar, idx
from torchcaps.data.spool import cache_folder, writing_cache
from torchcaps.errors import TorchcapsError
from torchcaps.messages import notice
from torchcaps.progress import ProgressBar

SAMPLE_FOLDER = Path(__file__).parents[1] / "mnist_sample"


@dataclass(frozen=True)
class Download:
    """Where a set is published, and the SHA-256 of each file.

    Attributes:
        unpacked: The sums of the files' content, which copies that were gzipped anew still have.
    """

    mirrors: tuple[str, ...]
    files: Mapping[str, str]
    unpacked: Mapping[str, str] = field(default_factory=dict)
    class_names: tuple[str, ...] = ()


_IDX_FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)
_CIFAR_ARCHIVE = "cifar-10-binary.tar.gz"
_CIFAR_BATCHES = (*(f"data_batch_{n}.bin" for n in range(1, 6)), "test_batch.bin")


def _idx_sums(*sums: str) -> dict[str, str]:
    return dict(zip(_IDX_FILES, sums, strict=True))


DOWNLOADS = {
    "mnist": Download(
        (
            "https://ossci-datasets.s3.amazonaws.com/mnist/",
            "https://storage.googleapis.com/cvdf-datasets/mnist/",
        ),
        _idx_sums(
            "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        ),
        _idx_sums(
            "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
            "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
            "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
            "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
        ),
    ),
    "fashion-mnist": Download(
        (
            "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
            "https://storage.googleapis.com/tensorflow/tf-keras-datasets/",
        ),
        _idx_sums(
            "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
            "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
            "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
            "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        ),
        _idx_sums(
            "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
            "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
            "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
            "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
        ),
        (
            *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
            *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
        ),
    ),
    "cifar10": Download(
        ("https://www.cs.toronto.edu/~kriz/",),
        {_CIFAR_ARCHIVE: "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"},
    ),
}
NAMES = ("mnist-sample", *DOWNLOADS)


def read(name: str) -> Manifests:
    """The splits of a named data set."""
    if name == "cifar10":
        batches = _cifar_batches()
        return {"train": cifar.read_batches(batches[:-1]), "test": cifar.read_batches(batches[-1:])}
    if name == "mnist-sample":
        files, names = [SAMPLE_FOLDER / file for file in _IDX_FILES], tuple[str, ...]()
    else:
        files, names = _fetch(name), DOWNLOADS[name].class_names
    train, test = idx.read_pair(files[0], files[1], names), idx.read_pair(files[2], files[3], names)
    return {"train": train, "test": test}


def _checksum_matches(path: Path, download: Download) -> bool:
    if not path.is_file():
        return False
    if pooch.file_hash(str(path)) == download.files[path.name]:
        return True
    try:
        with unpacked(path) as file:
            digest = hashlib.file_digest(file, "sha256")  # type: ignore[call-overload]
    except TorchcapsError:
        return False
    return digest.hexdigest() == download.unpacked.get(path.name)


def _fetch(name: str) -> list[Path]:
    download, mirror = DOWNLOADS[name], os.environ.get("TORCHCAPS_MIRROR")
    mirrors = (f"{mirror.rstrip('/')}/{name}/",) if mirror else download.mirrors
    paths = [cache_folder() / name / file for file in download.files]
    missing = [path for path in paths if not _checksum_matches(path, download)]
    for index, path in enumerate(missing):
        with writing_cache(name) as folder:
            failure = _download(path, mirrors, download.files[path.name])
        if failure:
            wanted = ", ".join(
                f"{p.name} (the copy there is damaged)" if p.exists() else p.name
                for p in missing[index:]
            )
            raise TorchcapsError(
                f"{name} could not be downloaded: {failure}. "
                f"Fetch {wanted} from {mirrors[0]} and put them in {folder}"
            )
    return paths


class _Bar:
    """The part of tqdm's interface that pooch uses, over a rich progress bar."""

    def __init__(self, bar: ProgressBar) -> None:
        self.total, self._bar = 0, bar

    def update(self, count: int) -> None:
        self._bar.total = self.total
        self._bar.advance(count)

    def reset(self) -> None:
        pass

    close = reset


def _download(path: Path, mirrors: tuple[str, ...], checksum: str) -> str | None:
    """Fetch a file from the first mirror that has it right, or say what went wrong."""
    from requests import HTTPError, RequestException  # slow to import

    failure = None
    for mirror in mirrors:
        url = mirror + path.name
        try:
            with ProgressBar(f"Downloading {path.name}", 0, unit="bytes", delay=0) as bar:
                fetcher = pooch.HTTPDownloader(_Bar(bar), chunk_size=2**16, timeout=30)
                pooch.retrieve(url, f"sha256:{checksum}", path.name, path.parent, None, fetcher)
            return None
        except HTTPError as error:
            failure = f"{url} answered with status {getattr(error.response, 'status_code', '?')}"
        except RequestException as error:
            failure = f"no complete answer from {url} ({type(error).__name__})"
        except ValueError:
            failure = f"{url} has the wrong checksum"
    return failure


def _cifar_batches() -> list[Path]:
    batches = [cache_folder() / "cifar10" / name for name in _CIFAR_BATCHES]
    if all(path.is_file() for path in batches):
        return batches
    (archive,) = _fetch("cifar10")
    notice("Unpacking %s.", archive)
    with (
        writing_cache("cifar10") as folder,
        FileLock(folder / ".lock"),
        tarfile.open(archive) as tar,
    ):
        for member in tar:
            name = Path(member.name).name
            if name in _CIFAR_BATCHES and (content := tar.extractfile(member)):
                with (folder / ".partial").open("wb") as file:
                    shutil.copyfileobj(content, file)
                    file.flush()
                    os.fsync(file.fileno())
                (folder / ".partial").replace(folder / name)
    return batches
