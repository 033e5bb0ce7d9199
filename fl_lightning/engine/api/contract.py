"""What a callback declares about itself. The order and the allowed pairs follow from this alone."""

from collections.abc import Set
from dataclasses import dataclass
from enum import Enum, IntEnum, auto

from fl_lightning.errors import UserError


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
    WHOLE_PATIENTS = "Poisson batches that hold all of a patient's records or none"
    DISTINCT_RECORDS = "Poisson batches that leave out the copies of a record"
    SEVERAL_CLIENTS = "a federation of several clients"
    AVERAGING = "a server that takes the mean of the updates"
    PLAIN_MEAN = "a server whose optimizer gets the mean of the updates as they were sent, but for central noise"
    POST_PROCESSING = "uploads that depend on a client's records through its trained weights alone"
    UNMASKED_MESSAGES = "messages that the server could read one by one, if only after a shuffler"
    PLAIN_INCREMENTS = "uploads that hold what the local optimizer did, and nothing else"


@dataclass(frozen=True)
class Contract:
    """A callback's place in the round, and its effect on the others.

    A defence or an algorithm is presumed to take away whatever its hooks could break, so that an unknown callback can
    never leave a wrong guarantee standing:

    | Its hooks | Take away | So that |
    |---|---|---|
    | `on_upload`, `on_decode`, `on_receive`, `on_mix` | `EXACT_UPDATES` | Central DP clips again at the server |
    | `on_decode` | `LINEAR_SUM` | Masks and shufflers are refused |
    | `on_commit`, `on_mix`, or hooks on both sides of central noise | `ISOLATED_UPDATES` | Central DP has no epsilon |
    | `on_aggregate` | `AVERAGING` | Central DP has no epsilon |
    | `on_receive`, `on_aggregate`, `on_release` | `PLAIN_MEAN` | Another site's attack may be "not tested" |
    | `extra_shapes` | `POST_PROCESSING` | DP-SGD has no epsilon |
    | `on_local_end`, `extra_shapes` | `PLAIN_INCREMENTS` | DP-SGD's shared noise is refused |

    Args:
        stage: Where its hooks run among the other callbacks'.
        needs: What it cannot run without.
        removes: What it takes away from the others.
        keeps: Its promise that it does not take these away, although its hooks could.
        attack: It gets copies of what it sees, sits out other attacks' replays, and is a column of an audit.
        algorithm: It changes training and claims no protection, so an audit keeps it in every row.
        tests_guarantee: An attack that tests a privacy statement and changes the model. An audit gives it a trial of
            its own wherever there is a statement.
        plants_records: An attack that changes the training data. An audit always gives it a trial of its own.
        public_records: Its `turn.record` holds only what the server may know, such as a count of steps, and goes
            there with the reply. A server in another process needs that to count what a defence has spent.
    """

    stage: Stage = Stage.COMMIT
    needs: Set[Capability] = frozenset()
    removes: Set[Capability] = frozenset()
    keeps: Set[Capability] = frozenset()
    attack: bool = False
    algorithm: bool = False
    tests_guarantee: bool = False
    plants_records: bool = False
    public_records: bool = False

    def __post_init__(self) -> None:
        if self.attack and self.algorithm:
            raise UserError("a contract is an attack's or an algorithm's, not both")
