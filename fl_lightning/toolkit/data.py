"""A client's examples, whose they are, and how batches and cohorts are drawn from them."""

from fl_lightning.engine.data.capture import Truth as Truth
from fl_lightning.engine.data.copies import Copies as Copies, source_ids as source_ids, storage_ids as storage_ids
from fl_lightning.engine.data.federated import MIN_PUBLIC as MIN_PUBLIC
from fl_lightning.engine.data.records import Holdings as Holdings, Records as Records
from fl_lightning.engine.data.samples import (
    ArraySamples as ArraySamples,
    DatasetSamples as DatasetSamples,
    Samples as Samples,
)
from fl_lightning.engine.data.sampling import NO_PATIENTS as NO_PATIENTS, Batching as Batching, Cohorts as Cohorts
from fl_lightning.engine.hosts.trainer.poisson_loader import PoissonLoader as PoissonLoader
