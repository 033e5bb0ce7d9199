"""The settings that every data module takes."""

from dataclasses import dataclass
from typing import Literal

from fl_lightning.settings import Settings, setting


@dataclass(kw_only=True, eq=False)
class DataOptions(Settings):
    root: str = setting("data", "The folder that holds the data sets; for npz the file, for folder the image tree")
    download: bool = setting(True, "Download a named data set that is not in root")
    partition: Literal["iid", "dirichlet", "shards", "natural"] = setting("iid", "How clients get their examples")
    alpha: float = setting(0.5, "Dirichlet concentration; lower is more uneven", above=0)
    shards_per_client: int = setting(2, "Runs of one class that a client gets under shards", at_least=1)
    samples_per_client: int | None = setting(None, "The most training examples of a client; null: no limit", at_least=1)
    train_samples: int | None = setting(None, "Use only so many training examples, the same for any seed", at_least=1)
    test_samples: int | None = setting(None, "Use only so many held-out examples, the same for any seed", at_least=1)
    client_test_fraction: float = setting(0.0, "Share of each client kept as its own test set", at_least=0, below=1)
    evaluate_on: Literal["test", "validation"] = setting("test", "The split behind the reported accuracy")
    image_size: int | None = setting(None, "Resize images to this square; null: as they are", at_least=1, at_most=1024)
