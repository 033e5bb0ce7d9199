"""`Federation`: the way in from Python."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.pytorch import LightningModule

from fl_lightning.engine.allowance import planned_allowance
from fl_lightning.engine.api.callback import FederatedCallback
from fl_lightning.engine.api.reporting import Outcome, Reporter
from fl_lightning.engine.api.streams import Streams, isolated_globals
from fl_lightning.engine.budgets import Origin, take_up_budgets
from fl_lightning.engine.checkpoint import load_checkpoint
from fl_lightning.engine.data.covering import cover_held_out, stored_budget
from fl_lightning.engine.data.loaders import as_federated
from fl_lightning.engine.hosts.simulation import Loop
from fl_lightning.engine.lightning_classes import MODULES
from fl_lightning.engine.options import FederationOptions, LocalWork
from fl_lightning.engine.round.composition import Composition
from fl_lightning.errors import UserError


@dataclass(kw_only=True, eq=False)
class Federation(FederationOptions, LocalWork):
    """Trains a LightningModule across simulated clients, through defences and under attack.

    It takes the config's `federation` keys, and the `client` keys but for the optimizer's, which is the module's own.

    A batch may be a tuple, a mapping, a dataclass or a packed sequence. Its inputs are what `forward` takes. Its labels
    are the entry called `label`, `labels`, `target`, `targets` or `y`, or else the next tensor. A `forward` that ends
    in a sigmoid or a softmax is scored as giving probabilities.

    What the module logs in validation and testing is reported like this:

    - Several loaders give `global/NAME/dataloader_idx_0` and so on, if the step takes `dataloader_idx`.
    - As many loaders as sites are matched to the sites by key, or else by position, and give `site/SITE/NAME`.
    - A shipped data module gives that for each site. With `client_test_fraction`, clients that are not named sites
      give `clients/mean_NAME`, `clients/lowest_NAME` and `clients/highest_NAME`.
    - A name that both steps log is the test's, and the validation's becomes `val_NAME`.
    - If neither step logs a loss, `global/loss` is what `training_step` returns on the held-out batches.

    During validation the logger discards everything, the learning rate is NaN, and the callbacks of
    `configure_callbacks` do not run. Attacks and the added scores read the sites' loaders, or else the first loader,
    and only the first 10,000 examples of a stream.

    Example:
        federation = Federation(rounds=3, clients=4, callbacks=[DynamicQuantization(bits=8), Eavesdropper()])
        outcome = federation.fit(module, datamodule)
        print(outcome.metrics["global/accuracy"], outcome.metrics["eavesdropper/accuracy"])
    """

    callbacks: Sequence[FederatedCallback] = ()
    """The defences, attacks and algorithms."""
    local: Sequence[str] = ()
    """Patterns such as `*norm*`, of the parameters and buffers that never leave a site: the config's `model.local`."""
    seed: int = 0
    """Decides the partition, the order of examples, and all other draws that are not secret."""
    secure_noise: bool | None = None
    """Whether the defences' noise, draws, masks and keys are secret. By default they are, unless a seeded run is
    resumed. False gives an experiment that repeats bit for bit, and is not for release."""
    fabric: Fabric | None = None
    """Supplies the device, the precision and the processes. The default is one process on the best device."""
    reporters: Sequence[Reporter] = ()
    """They are told of each round's metrics and pictures."""
    checkpoint: str | Path | None = None
    """The file to keep the last checkpoint in."""

    def fit(
        self,
        module: LightningModule,
        data: Any = None,
        val_dataloaders: Any = None,
        *,
        resume: str | Path | None = None,
    ) -> Outcome:
        """Trains the module, and leaves the global weights in it.

        Args:
            module: Any LightningModule with automatic optimization and one optimizer.
            data: A data module, `FederatedData`, one loader to share out, or a list with a loader for each client.
                By default, the module's own loaders.
            val_dataloaders: As a Trainer takes them. As many as there are clients' loaders are those sites' own.
            resume: A checkpoint to go on from. Without one, the callbacks start afresh but for their privacy budgets.
        """
        with isolated_globals():
            loop = self.prepare(module, data, val_dataloaders, resume=resume)
            return loop.run(self.reporters, Path(self.checkpoint) if self.checkpoint else None)

    def prepare(
        self,
        module: LightningModule,
        data: Any = None,
        val_dataloaders: Any = None,
        *,
        resume: str | Path | None = None,
    ) -> Loop:
        """The first half of `fit`: starts the processes and makes every check, but trains and writes nothing."""
        if not isinstance(module, MODULES):
            raise UserError(f"{type(module).__name__} is not a LightningModule")
        fabric = self.launched_fabric()
        stored = None if resume is None else load_checkpoint(Path(resume))
        origin = Origin.of(self.callbacks, stored)
        secure = not (stored and stored["seeded"]) if self.secure_noise is None else self.secure_noise
        streams = Streams(origin.seed(self.seed), secure=secure)
        source = module if data is None else data
        data = as_federated(source, self.clients, self.seed, module=module, validation=val_dataloaders)
        if not data.is_covered:
            allowance = planned_allowance(data, Composition(self.callbacks).callbacks, self, self)
            cover_held_out(data, allowance, streams, stored=stored_budget(stored, self.callbacks), module=module)
        loop = Loop(
            module,
            data,
            options=self,
            work=self,
            callbacks=self.callbacks,
            streams=streams,
            fabric=fabric,
            origin=origin,
            local=self.local,
        )
        if resume is not None and stored is not None:
            loop.resume(stored, Path(resume))
        take_up_budgets(loop.callbacks, loop.setup.ledger, loop.processes, origin, resumed=stored is not None)
        return loop

    def launched_fabric(self) -> Fabric:
        """The given `fabric` or the default one, with its processes started."""
        fabric = self.fabric or Fabric(accelerator="cuda" if torch.cuda.is_available() else "cpu", devices=1)
        if not fabric._launched:
            fabric.launch()
        return fabric
