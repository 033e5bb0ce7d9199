"""What a callback declares about itself. The order and the allowed pairs follow from this alone."""

from collections.abc import Set
from dataclasses import dataclass
from enum import Enum, IntEnum, auto


class Stage(IntEnum):
    """The places in a round, in order. CLIP to MASK are the steps of the upload."""

    BROADCAST = auto()
    LOCAL_TRAINING = auto()
    CLIP = auto()
    """Sees the increment under either protocol. From RANDOMIZE on, a FLOP message holds the whole model."""
    RANDOMIZE = auto()
    QUANTIZE = auto()
    PERMUTE = auto()
    MASK = auto()
    WIRE = auto()
    MIX = auto()
    RECEIVE = auto()
    SUM = auto()
    RELEASE = auto()
    COMMIT = auto()


class Capability(Enum):
    """Something that a callback can need, or take away from the others. Each value completes "needs ..."."""

    INDIVIDUAL_UPDATES = "each client's own message at the server"
    LINEAR_SUM = "messages that can be summed before they are decoded"
    REAL_VALUES = "real numbers to work on, not codes"
    EXACT_UPDATES = "updates that reach the sum as they were clipped"
    ISOLATED_UPDATES = "clients that affect the model through their own update alone"
    UPDATE_CLIPPING = "sole control of each update's clip and noise"
    GRADIENTS = "sole control of the local gradients"
    WHOLE_COHORT = "all the cohort's messages at once"
    EQUAL_WEIGHTS = "clients that count equally"
    NO_BUFFERS = "a message without buffers"
    POISSON_BATCHES = "local batches drawn by Poisson sampling"
    SEVERAL_CLIENTS = "a federation of several clients"


@dataclass(frozen=True)
class Contract:
    """A callback's place in the round, and its effect on the others.

    A defence is presumed to take away whatever its hooks could break (see `composition.PRESUMED`), so that an
    unknown callback can never leave a wrong guarantee standing. `keeps` is its promise that it does not.
    """

    stage: Stage = Stage.COMMIT
    needs: Set[Capability] = frozenset()
    removes: Set[Capability] = frozenset()
    keeps: Set[Capability] = frozenset()
    attack: bool = False
    """An attack gets copies of what it sees, and sits out other attacks' replays."""
