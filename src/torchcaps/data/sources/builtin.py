"""The data sets that have a name: one in the package, the others downloaded once."""

import hashlib
import os
import tarfile
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pooch
from filelock import FileLock

from torchcaps.data.io.streams import unpacked
from torchcaps.data.manifest import Manifests
from torchcaps.data.sources import cifar, idx
from torchcaps.data.spool import cache_folder, writing_cache
from torchcaps.errors import TorchcapsError
from torchcaps.files import replacing
from torchcaps.messages import notice
from torchcaps.progress import ProgressBar

SAMPLE_FOLDER = Path(__file__).parents[1] / "mnist_sample"


@dataclass(frozen=True)
class Download:
    """A table of downloads.toml."""

    mirrors: Sequence[str]
    files: Mapping[str, str]
    unpacked: Mapping[str, str] = field(default_factory=dict)
    class_names: Sequence[str] = ()


_TABLES = tomllib.loads(Path(__file__).with_name("downloads.toml").read_text("utf-8"))
DOWNLOADS = {name: Download(**table) for name, table in _TABLES.items()}
NAMES = ("mnist-sample", *DOWNLOADS)


def read(name: str) -> Manifests:
    if name == "cifar10":
        batches = _cifar_batches()
        return {"train": cifar.read_batches(batches[:-1]), "test": cifar.read_batches(batches[-1:])}
    download = DOWNLOADS.get(name, DOWNLOADS["mnist"])
    files = _fetch(name) if name in DOWNLOADS else [SAMPLE_FOLDER / each for each in download.files]
    return {
        "train": idx.read_pair(files[0], files[1], download.class_names),
        "test": idx.read_pair(files[2], files[3], download.class_names),
    }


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


def _download(path: Path, mirrors: Sequence[str], checksum: str) -> str | None:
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
    names = [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]
    batches = {name: cache_folder() / "cifar10" / name for name in names}
    if not all(path.is_file() for path in batches.values()):
        (archive,) = _fetch("cifar10")
        notice("Unpacking %s.", archive)
        with (
            writing_cache("cifar10") as folder,
            FileLock(folder / ".lock"),
            tarfile.open(archive) as tar,
        ):
            for member in tar:
                if (path := batches.get(Path(member.name).name)) and (
                    file := tar.extractfile(member)
                ):
                    with replacing(path) as temporary:
                        temporary.write_bytes(file.read())
    return list(batches.values())
