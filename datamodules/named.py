"""Published data sets, by name."""

import contextlib
import socket
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
import torchvision

from fl_lightning.datamodules.base import FederatedDataModule
from fl_lightning.datamodules.corpus import Corpus, Split
from fl_lightning.datamodules.folder_images import read_folder
from fl_lightning.datamodules.npz import read_npz
from fl_lightning.errors import UserError, unknown
from fl_lightning.settings import setting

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
MEDICAL_MNIST_HOME = "https://github.com/apolanco3225/Medical-MNIST-Classification"
DOWNLOAD_TIMEOUT = 30


@dataclass(kw_only=True, eq=False)
class NamedDataModule(FederatedDataModule):
    """A published data set. `<root>/<name>.npz` is used if it exists, and otherwise the publisher's own files."""

    name: str = setting("digits", "The data set")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.name not in NAMED:
            raise unknown("data set", self.name, NAMED)

    def load(self) -> Corpus:
        root = Path(self.root).expanduser()
        archive = root / f"{self.name}.npz"
        if self.name == "digits":
            return _digits()
        if self.name in MEDMNIST:
            return _medmnist(self.name, archive, self.download)
        if archive.exists():
            return replace(read_npz(archive), medical=self.name == "medical_mnist", shuffled=self.name in TORCHVISION)
        if self.name == "medical_mnist":
            return _medical_mnist(root / "MedNIST")
        return _torchvision(self.name, root, self.download)


def _digits() -> Corpus:
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = torch.from_numpy(np.rint(digits.images * (255 / 16)).astype(np.uint8))[:, None]
    train, test = Split(pixels, torch.from_numpy(digits.target).long()).held_out(0.25, "test")
    return Corpus(train=train, test=test, class_names=tuple("0123456789"), shuffled=True)


def _medical_mnist(folder: Path) -> Corpus:
    if not folder.is_dir():
        raise UserError(
            f"medical_mnist is not in {folder}; get it from {MEDICAL_MNIST_HOME} and put its six class folders there"
        )
    corpus = read_folder(folder, None)
    # It has no official split, and 440 of its images are exact repeats.
    rest, test = corpus.train.held_out(0.1, "test")
    train, validation = rest.held_out(0.1, "validation")
    return replace(corpus, train=train, validation=validation, test=test, medical=True, shuffled=True)


def _medmnist(name: str, archive: Path, download: bool) -> Corpus:
    import medmnist

    info = medmnist.INFO[name]
    if not archive.exists():
        with _fetching(name, archive, info["url"]):
            if not download:
                raise FileNotFoundError("data.download is off")
            try:
                torchvision.datasets.utils.download_url(info["url"], archive.parent, archive.name, info["MD5"])
            except BaseException:
                archive.unlink(missing_ok=True)
                raise
    corpus = read_npz(archive)
    names = tuple(info["label"].get(label, label) for label in corpus.class_names)
    return replace(corpus, class_names=names, medical=True)


def _torchvision(name: str, root: Path, download: bool) -> Corpus:
    kind = getattr(torchvision.datasets, TORCHVISION[name])
    folder, url = (kind.base_folder, kind.url) if hasattr(kind, "url") else (f"{kind.__name__}/raw", kind.mirrors[0])
    with _fetching(name, root / folder, url):
        sets = [kind(root, train=train, download=download) for train in (True, False)]
    splits = []
    for each in sets:
        pixels = torch.as_tensor(each.data)
        pixels = pixels[:, None] if pixels.ndim == 3 else pixels.permute(0, 3, 1, 2).contiguous()
        splits.append(Split(pixels, torch.as_tensor(each.targets).long()))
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
