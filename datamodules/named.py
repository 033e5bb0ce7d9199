"""Published data sets, by name."""

import contextlib
import logging
import socket
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import torch
import torchvision

from fl_lightning.datamodules.base import FederatedDataModule
from fl_lightning.datamodules.corpus import Corpus, Split
from fl_lightning.datamodules.folder_images import read_folder
from fl_lightning.datamodules.npz import npz_catalogue
from fl_lightning.datamodules.options import DataOptions
from fl_lightning.errors import UserError, unknown
from fl_lightning.settings import setting

log = logging.getLogger(__name__)

TORCHVISION = {"mnist": "MNIST", "fashion_mnist": "FashionMNIST", "cifar10": "CIFAR10", "cifar100": "CIFAR100"}
MEDMNIST = tuple(
    f"{name}mnist"
    for name in (
        "blood",
        "breast",
        "chest",
        "derma",
        "oct",
        "organa",
        "organc",
        "organs",
        "path",
        "pneumonia",
        "retina",
        "tissue",
    )
)
NAMED = ("digits", *TORCHVISION, "medical_mnist", *MEDMNIST)
DIGITS = "sklearn/datasets/data/digits.csv.gz"
MEDICAL_MNIST_HOME = "https://github.com/apolanco3225/Medical-MNIST-Classification"
MEDMNIST_SIZES = (28, 64, 128, 224)
DOWNLOAD_TIMEOUT = 30


@dataclass(kw_only=True, eq=False)
class NamedDataModule(FederatedDataModule):
    """A published data set. `<root>/<name>.npz` is used if it exists, and otherwise the publisher's own files.

    Example:
        NamedDataModule(name="pneumoniamnist", root="data", partition="dirichlet")
    """

    name: str = setting("digits", "The data set")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.name not in NAMED:
            raise unknown("data set", self.name, NAMED)

    def catalogue(self) -> Corpus:
        root = Path(self.root).expanduser()
        archive = root / f"{self.name}.npz"
        if self.name == "digits":
            return _digits()
        if self.name in MEDMNIST:
            return _medmnist(self.name, root, self)
        if archive.exists():
            corpus = npz_catalogue(archive, self)
            return replace(corpus, medical=self.name == "medical_mnist", shuffled=self.name in TORCHVISION)
        if self.name == "medical_mnist":
            return _medical_mnist(root / "MedNIST")
        return _torchvision(self.name, root, self.download)


def _digits() -> Corpus:
    """From scikit-learn's own file. Its loader would add half a second of imports to the start."""
    rows = np.loadtxt(str(distribution("scikit-learn").locate_file(DIGITS)), np.uint8, delimiter=",")
    pixels = torch.from_numpy(np.rint(rows[:, :-1] * (255 / 16)).astype(np.uint8)).view(-1, 1, 8, 8)
    labels = torch.from_numpy(rows[:, -1]).long()
    train, test = Split(pixels, labels).held_out(0.25, "test", labels)
    return Corpus(train=train, test=test, class_names=tuple("0123456789"), shuffled=True)


def _medical_mnist(folder: Path) -> Corpus:
    if not folder.is_dir():
        raise UserError(
            f"medical_mnist is not in {folder}; get it from {MEDICAL_MNIST_HOME} and put its six class folders there"
        )
    corpus = read_folder(folder, None)
    # It has no official split, and 440 of its images are exact repeats.
    rest, test = corpus.train.held_out(0.1, "test", corpus.train.labels)
    train, validation = rest.held_out(0.1, "validation", rest.labels)
    return replace(corpus, train=train, validation=validation, test=test, medical=True, shuffled=True)


def _medmnist(name: str, root: Path, options: DataOptions) -> Corpus:
    """From the smallest of MedMNIST's own files that is at least as large as `image_size`."""
    import medmnist

    info = medmnist.INFO[name]
    # A slight enlargement, as to 32 px for a network that needs it, is no reason for a larger file.
    side = options.image_size or 28
    wanted = 28 if side <= 32 or options.decide_from == "all" else min(side, MEDMNIST_SIZES[-1])
    suffixes = {size: "" if size == 28 else f"_{size}" for size in MEDMNIST_SIZES}
    present = [size for size, suffix in suffixes.items() if (root / f"{name}{suffix}.npz").exists()]
    best = min(size for size in MEDMNIST_SIZES if size >= wanted)
    usable = [size for size in present if size >= wanted] if wanted > 28 else [28]
    size = min(usable, default=max(present, default=best))
    if size < best:
        log.warning(
            "The %d px images of %s are enlarged. For MedMNIST's own %d px images, put %s in %s.",
            *(size, name, best, info[f"url{suffixes[best]}"], root),
        )
    archive, url = root / f"{name}{suffixes[size]}.npz", info[f"url{suffixes[size]}"]
    if not archive.exists():
        with _fetching(name, archive, url):
            if not options.download:
                raise FileNotFoundError("data.download is off")
            try:
                torchvision.datasets.utils.download_url(url, root, archive.name, info[f"MD5{suffixes[size]}"])
            except BaseException:
                archive.unlink(missing_ok=True)
                raise
    corpus = npz_catalogue(archive, options)
    names = tuple(info["label"].get(label, label) for label in corpus.class_names)
    return replace(corpus, class_names=names, medical=True)


def _torchvision(name: str, root: Path, download: bool) -> Corpus:
    kind = getattr(torchvision.datasets, TORCHVISION[name])
    folder, url = (kind.base_folder, kind.url) if hasattr(kind, "url") else (f"{kind.__name__}/raw", kind.mirrors[0])
    with _fetching(name, root / folder, url):
        sets = [kind(root, train=train, download=download) for train in (True, False)]
    splits = []
    for dataset in sets:
        pixels = torch.as_tensor(dataset.data)
        pixels = pixels[:, None] if pixels.ndim == 3 else pixels.permute(0, 3, 1, 2).contiguous()
        splits.append(Split(pixels, torch.as_tensor(dataset.targets).long()))
    return Corpus(train=splits[0], test=splits[1], class_names=tuple(sets[0].classes), shuffled=True)


@contextlib.contextmanager
def _fetching(name: str, place: Path, url: str) -> Iterator[None]:
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(DOWNLOAD_TIMEOUT)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (OSError, RuntimeError, EOFError, ValueError, TypeError, AssertionError, struct.error) as error:
        cause = " ".join(str(error).split())[:200]
        raise UserError(
            f"{name} is missing, truncated or could not be downloaded ({cause}). Get it from {url} and put it at"
            f" {place}, or save it as {name}.npz in data.root"
        ) from error
    finally:
        socket.setdefaulttimeout(before)
