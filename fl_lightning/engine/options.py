"""The settings of the round loop and of a client's local work."""

from dataclasses import dataclass
from typing import Literal

from fl_lightning.settings import Settings, setting


@dataclass(kw_only=True, eq=False)
class FederationOptions(Settings):
    rounds: int = setting(10, "Rounds of training", at_least=1)
    clients: int = setting(5, "Clients that share the training data; data that comes by site sets this", at_least=1)
    clients_per_round: int | None = setting(None, "Cohort size, or its mean under Poisson; null: all", at_least=1)
    sampling: Literal["fixed", "poisson"] = setting("fixed", "How a round's cohort is drawn")
    dropout: float = setting(0.0, "The chance that a chosen client sends nothing", at_least=0, below=1)
    protocol: Literal["flip", "flop"] = setting("flip", "flip sends the increment, flop the whole model")
    aggregator: Literal["fedavg", "fedavgm", "fedadam"] = setting("fedavg", "The server's optimizer")
    server_lr: float | None = setting(None, "The server's step size; null: 1, or 0.01 for fedadam", above=0)
    server_momentum: float = setting(0.9, "Momentum of fedavgm and fedadam", at_least=0, below=1)
    engine: Literal["auto", "sequential", "stacked"] = setting("auto", "Train clients one by one, or several a pass")
    eval_every: int = setting(1, "Rounds between evaluations; the last round is always evaluated", at_least=1)
    checkpoint_every: int = setting(1, "Rounds between checkpoints; a stopped run also writes one", at_least=1)


@dataclass(kw_only=True, eq=False)
class LocalWork(Settings):
    epochs: int = setting(1, "Passes over its data that a client makes in a round", at_least=1, at_most=10**6)
    steps: int | None = setting(
        None, "Steps that a client makes in a round; overrides epochs", at_least=1, at_most=10**7
    )
    batch_size: int = setting(32, "Examples in a step, or their mean under DP-SGD", at_least=1)
    schedule: Literal["round", "run"] = setting(
        "round", "A module's schedulers and epoch count span a round, or the run"
    )
    batch_inputs: list[int | str] | None = setting(None, "Positions or names of the inputs in a batch; null: guess")
    batch_labels: int | str | None = setting(None, "Position or name of the labels in a batch; null: guess")
