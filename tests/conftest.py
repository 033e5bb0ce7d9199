import functools
import gc
import importlib.metadata
import logging
import os
import re
import warnings
from pathlib import Path

import pytest

os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    HF_HUB_OFFLINE="1",
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
)
os.environ.pop("WANDB_API_KEY", None)
# Dozens of tests start Python, which would compile the whole package each time.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def pytest_addoption(parser):
    parser.addoption("--accelerator", default="cuda", choices=["cuda", "cpu"], help="cpu rehearses the GPU tests")


def pytest_collection_modifyitems(items):
    """The long tests go first. At the end, one worker would run them while the other has nothing left."""
    items.sort(key=lambda item: item.path.name not in ("test_package.py", "test_release.py", "test_second_device.py"))


def pytest_collection_finish():
    """Spares each full collection of garbage a walk over all that torch and Lightning have imported."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def packages_listed_once():
    """Each Fabric and each Trainer would read every installed package's entry points again."""
    from lightning.fabric.utilities import registry

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "entry_points", functools.cache(importlib.metadata.entry_points), raising=False)
        yield


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    import torch

    monkeypatch.chdir(tmp_path)
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "TORCH_HOME", "NETRC"):
        monkeypatch.setenv(name, str(tmp_path.parent / name.lower()))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    logger = logging.getLogger("fl_lightning")
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.NOTSET)


@pytest.fixture
def no_warnings(monkeypatch):
    """Fails a test on any warning that a user would see, unless the test adds its first words to this list."""
    expected, logged, handle = [], [], logging.Logger.handle

    def noting(logger, record):
        if record.levelno >= logging.WARNING:
            logged.append(record.getMessage())
        handle(logger, record)

    monkeypatch.setattr(logging.Logger, "handle", noting)
    with warnings.catch_warnings(record=True, action="always") as raised:
        for hidden_by_default in (DeprecationWarning, PendingDeprecationWarning, ImportWarning, ResourceWarning):
            warnings.simplefilter("ignore", hidden_by_default)
        yield expected
    seen = logged + [str(warning.message) for warning in raised]
    assert [message for message in seen if not message.startswith(tuple(expected))] == []


DRAWING = re.compile(
    r"app/(approval|audit|compare|reports|studies)/|tasks/|quickstart"
    r"|test_(predict|segmentation|text_in_the_terminal|volumes)\.py"
)
"""The tests in which plots are rendered. Between them they have every kind, and names that could break one."""


@pytest.fixture(autouse=True)
def blank_plots(request, monkeypatch):
    """Elsewhere a plot is built, and saved as one pixel. Rendering would take most of a small run's time."""
    from PIL import Image

    def save(figure, file, **_):
        Image.new("RGB", (1, 1)).save(file, "png")

    if not DRAWING.search(request.node.nodeid):
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", save)


@pytest.fixture
def real_data():
    if not os.environ.get("FL_LIGHTNING_DATA"):
        pytest.skip("set FL_LIGHTNING_DATA to a folder with the real data sets")
    return Path(os.environ["FL_LIGHTNING_DATA"])


@pytest.fixture
def cli(capsys):
    """Runs the command in this process, and gives its status and all that it printed."""
    from fl_lightning.app.cli import main

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        return status, captured.out + captured.err

    return run


@pytest.fixture(scope="session")
def monai():
    try:
        import monai
    except AttributeError as error:
        pytest.skip(f"this MONAI needs TorchScript, which this torch no longer has: {error}")
    return monai
