"""What an examination works on."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lightning.fabric import Fabric
from lightning.pytorch import LightningModule

from fl_lightning.app.config.schema import Config
from fl_lightning.engine.data.batches import BatchParts
from fl_lightning.engine.data.federated import FederatedData
from fl_lightning.engine.data.sampling import Batching
from fl_lightning.recording.format import Entry
from fl_lightning.recording.reader import Recording


@dataclass(kw_only=True)
class Case:
    """What is examined.

    Args:
        recording: The updates.
        numbers: Each recorded client's number in `data`, and in the attacks' settings.
        module: The model, holding the first broadcast.
        data: Each client's examples, which are none where the config has no data.
        batchings: Each client's local work.
        fabric: The device and the precision.
        batch_parts: Which parts of a batch are inputs, and which labels.
        remarks: How the data was matched to the recording, for the closing table.
        doubt: Why an attack that finds nothing shows nothing.
    """

    recording: Recording
    numbers: Mapping[str, int]
    module: LightningModule
    data: FederatedData
    batchings: Sequence[Batching]
    fabric: Fabric
    batch_parts: BatchParts
    remarks: list[str] = field(default_factory=list)
    doubt: str | None = None


def batching_of(entry: Entry | None, held: int, config: Config, written: Mapping[str, Any], ours: bool) -> Batching:
    """A client's local work, from the recording where it says, and else from its `held` examples and the config."""
    records = (entry and entry.examples) or held or config.client.batch_size
    work = replace(config.client, steps=(entry and entry.steps) or config.client.steps)
    if work.steps and not ours and "batch_size" not in (written.get("client") or {}):
        work.batch_size = math.ceil(records * work.epochs / work.steps)
    return Batching.of(records, work, poisson=False)
