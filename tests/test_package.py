import os
import re
import runpy
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from helpers import ROOT, SMALL, python, summary

PACKAGES = ("fl_lightning", "callbacks", "datamodules", "configs")


def sources(folder):
    return [path for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".pyi", ".yaml", ".html")]


def test_the_wheel_holds_everything_under_one_name_and_runs_beside_a_users_callbacks():
    for name in (*PACKAGES, "pyproject.toml", "README.md", "LICENSE"):
        if (ROOT / name).is_dir():
            shutil.copytree(
                ROOT / name, Path("source", name), symlinks=True, ignore=shutil.ignore_patterns("*.so", "__pycache__")
            )
        else:
            shutil.copy(ROOT / name, "source")
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", ".", "source")
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        names = set(wheel.namelist())
        wheel.extractall("site")
    assert {name.split("/")[0] for name in names if "dist-info" not in name} == {"fl_lightning"}
    for package in PACKAGES:
        prefix = "" if package == "fl_lightning" else "fl_lightning/"
        assert {prefix + path.relative_to(ROOT).as_posix() for path in sources(package)} <= names

    Path("project/callbacks").mkdir(parents=True)
    Path("project/callbacks/__init__.py").write_text(
        "import fl_lightning\n\n\nclass Mine(fl_lightning.FederatedCallback):\n"
        "    def on_commit(self, commit):\n        commit.log('home', fl_lightning.__file__)\n"
    )
    arguments = "train", "--config", "quickstart", *SMALL, "callbacks.mine.class_path=callbacks.Mine", "output_dir=run"
    python(
        "-m", "fl_lightning", *arguments, cwd="project", env=os.environ | {"PYTHONPATH": str(Path("site").resolve())}
    )
    assert Path(summary("project/run")["mine/home"]).is_relative_to(Path("site").resolve())


NOT_AT_A_SITE = """imagecodecs jinja2 lpips matplotlib medmnist nibabel omegaconf openpyxl optuna pandas plotly pydicom
python_calamine rich seaborn skimage tifffile timm transformers wandb webencodings"""


def test_a_site_trains_where_no_plotting_search_spreadsheet_or_wandb_package_is_installed():
    """They are left out of the environment, since torchmetrics imports matplotlib wherever it is installed."""
    Path("packages").mkdir()
    for folder in (Path(entry) for entry in sys.path if entry.endswith("-packages") and Path(entry).is_dir()):
        for path in folder.iterdir():
            link = Path("packages", path.name)
            if re.split("[-.]", path.name.lower())[0] not in NOT_AT_A_SITE.split() and not link.exists():
                link.symlink_to(path)
    paths = os.pathsep.join([str(ROOT), str(Path("packages").resolve())])
    python("-S", ROOT / "tests/scripts/slim_site.py", env=os.environ | {"PYTHONPATH": paths})


@pytest.mark.usefixtures("no_warnings")
def test_the_plain_trainer_example(capsys):
    runpy.run_path(str(ROOT / "examples/plain_trainer.py"))
    accuracy, epsilon = map(float, re.search(r"accuracy (\S+) at epsilon (\S+)", capsys.readouterr().out).groups())
    assert accuracy > 0.7 and 7.9 < epsilon <= 8


@pytest.mark.usefixtures("no_warnings")
def test_the_site_folders_example(cli):
    rng = np.random.default_rng(0)
    for number in range(120):
        folder = Path("tree", f"site {number % 3}", ["dark", "light"][number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 100, (12, 12), dtype=np.uint8)
        pixels[:6] += 150 * np.uint8(number % 2)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    shutil.copytree(ROOT / "examples", "examples")
    status, output = cli(
        "train", "--config", "examples/site_folders.yaml", "data.root=tree", "output_dir=run", "wandb.mode=disabled"
    )
    assert status == 0 and [summary("run")[f"site/site {n}/accuracy"] for n in range(3)] == [1, 1, 1], output


@pytest.mark.usefixtures("no_warnings")
def test_the_new_defence_example(cli):
    path = ROOT / "examples/top_k.py"
    options = f"callbacks.top_k.class_path={path}:TopK", "callbacks.quantization={}"
    for share in (0.1, 1):
        assert (
            cli("train", *SMALL, *options, f"callbacks.top_k.init_args.share={share}", f"output_dir=run{share}")[0] == 0
        )
    assert (
        summary("run0.1")["top_k/lost"] > 0 == summary("run1")["top_k/lost"] and len(path.read_text().splitlines()) < 40
    )


def test_your_own_data_module_takes_the_shipped_models_and_partitions(cli):
    Path("own_data.py").write_text(
        "import lightning, torch\nfrom torch.utils.data import DataLoader\n\n\n"
        "class Blobs(lightning.LightningDataModule):\n"
        "    def train_dataloader(self):\n"
        "        return DataLoader([{'x': torch.randn(3) + 4 * torch.eye(3)[y], 'y': y} for y in [0, 1, 2] * 30])\n"
        "    val_dataloader = train_dataloader\n"
    )
    options = "data.class_path=own_data.Blobs", "data.partition=dirichlet", "federation.rounds=12", "output_dir=run"
    status, output = cli("train", *SMALL, *options)
    assert status == 0 and summary("run")["global/accuracy"] > 0.9, output


DOCS = [
    path
    for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    # The guide to text needs models and tables, which its own test builds.
    if "```python" in path.read_text(encoding="utf-8") and path.name != "text.md"
]


@pytest.mark.parametrize("path", DOCS, ids=lambda path: path.name)
def test_the_code_in_the_docs_runs(path):
    blocks = re.findall(r"```python\n(.*?)```", path.read_text(encoding="utf-8"), re.DOTALL)
    Path("page.py").write_text("\n".join(blocks), encoding="utf-8")
    assert "print" in "".join(blocks) and runpy.run_path("page.py", run_name="__main__")


def test_the_docs_list_of_keys_is_the_schemas_and_their_links_lead_somewhere(cli):
    assert cli("train", "--keys")[1] == (ROOT / "docs/keys.md").read_text(encoding="utf-8")
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


@pytest.mark.usefixtures("no_warnings")
def test_the_lora_example_trains_a_text_model_on_its_tokenizers_batches(monkeypatch, capsys):
    import torch
    from transformers import BertConfig, BertModel, BertTokenizerFast

    from fl_lightning.engine.api.streams import Streams

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "card", "cash", *(fillers := list("abcdefghijklmnop"))]
    Path("tiny").mkdir()
    Path("tiny/vocab.txt").write_text("\n".join(words))
    BertTokenizerFast.from_pretrained("tiny").save_pretrained("tiny")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=len(words), initializer_range=0.3, **sizes)).save_pretrained("tiny")
    rows = [
        f"{a} {b} {f'{word} ' * (3 + (a < b))},{word}" for a in fillers for b in fillers for word in ("card", "cash")
    ]
    for split in ("train", "test"):
        Path(f"{split}.csv").write_text("\n".join(["text,category", *rows]))
    monkeypatch.setattr(sys, "argv", ["lora", ".", "--model=tiny", "--epochs=10"])
    # The example's noise is secret, and a model this small now and then learns little under it, or from its start.
    torch.manual_seed(0)
    monkeypatch.setattr("fl_lightning.TrainerBridge._streams", lambda *_: Streams(0))
    runpy.run_path(str(ROOT / "examples/lora_banking77.py"), run_name="__main__")
    accuracy, epsilon = map(float, re.search(r"accuracy (\S+) at epsilon (\S+)", capsys.readouterr().out).groups())
    assert accuracy > 0.9
    assert 7.9 < epsilon <= 8
