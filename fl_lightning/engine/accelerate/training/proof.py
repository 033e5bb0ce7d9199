"""Whether a module can be stacked. Before the first round, one step of two clients must agree on both engines."""

import copy
import math
from collections.abc import Sequence

import torch
from lightning.fabric.plugins import Precision
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from fl_lightning.engine.accelerate.tracing.tape import Untraceable
from fl_lightning.engine.accelerate.training.feed import loaded_batches
from fl_lightning.engine.accelerate.training.stack import Stack
from fl_lightning.engine.accelerate.training.trainer import StackedTrainer
from fl_lightning.engine.api.layout import flatten
from fl_lightning.engine.api.setup import Setup
from fl_lightning.engine.api.streams import Streams, isolated_globals
from fl_lightning.engine.api.views import Turn
from fl_lightning.engine.data.samples import Samples, stored_rows
from fl_lightning.engine.devices import full_float32
from fl_lightning.engine.lightning_classes import has_own
from fl_lightning.engine.module.stand_in import has_transfer_hooks
from fl_lightning.engine.round.composition import Composition
from fl_lightning.engine.site.sequential import TRAINING_HOOKS, SequentialTrainer

TOLERANCE = 1e-2
"""Relative. Rounding alone can switch a ReLU on or off, so float32 gradients agree far less closely than losses."""
NEAR, SHIFT = 0.1, 1e-4
"""A gradient that is so near gets a second try, with each weight moved by this share of itself. Zeros stay zeros."""
SHAPES_SEEN = 8
LARGEST_ON_A_CPU = 2**23
AROUND_THE_STEP = (*TRAINING_HOOKS, "configure_gradient_clipping", "backward", "optimizer_step", "lr_scheduler_step")


class _NearMiss(Untraceable):
    """A gradient differs by no more than one switched ReLU could explain."""


def stacked_trainer(
    sequential: SequentialTrainer, clients: Sequence[Samples], setup: Setup, callbacks: Composition, *, insists: bool
) -> StackedTrainer:
    """Raises `Untraceable` unless the gradients, the update and all that is logged are the sequential trainer's."""
    _refuse_hooks(sequential, callbacks)
    if setup.precision == "16-mixed":
        raise Untraceable("fp16 needs a loss scale for each client")
    if setup.local:
        raise Untraceable("each site has state of its own")
    if not insists and sequential.model.device.type == "cpu" and setup.layout.size > LARGEST_ON_A_CPU:
        raise Untraceable("on a CPU, a stack of so large a model takes more memory and no less time")
    trainer = StackedTrainer(setup, sequential)
    with isolated_globals(), full_float32(), torch.enable_grad():
        try:
            _check_loading(trainer, clients)
            trainer.limit_activations(_turns(trainer, clients)[0])
            _compare_first_steps(_without_autocast(trainer, clients), clients)
        except Exception as error:
            raise Untraceable(f"its first step fails in a stack ({type(error).__name__}: {error})") from error
        finally:
            sequential.model.load(setup.initial)
    return trainer


def _refuse_hooks(sequential: SequentialTrainer, callbacks: Composition) -> None:
    for callback in (callback for hook in TRAINING_HOOKS for callback in callbacks.having(hook)):
        raise Untraceable(f"{callback.key} works inside each training step")
    for hook in (hook for hook in AROUND_THE_STEP if has_own(sequential.module, hook)):
        raise Untraceable(f"it has its own {hook}")
    if has_transfer_hooks(sequential.module):
        raise Untraceable("it has hooks for the transfer of a batch")


def _without_autocast(trainer: StackedTrainer, clients: Sequence[Samples]) -> StackedTrainer:
    """bf16 rounds too coarsely to show a wrong gradient, so the engines are compared in float32."""
    if trainer.setup.precision != "bf16-mixed":
        return trainer
    sequential = copy.copy(trainer.sequential)
    sequential.precision = Precision()
    return StackedTrainer(trainer.setup, sequential)


def _compare_first_steps(trainer: StackedTrainer, clients: Sequence[Samples]) -> None:
    """With about one start in a few hundred, rounding switches a ReLU that matters. A fault shows at both tries."""
    try:
        _compare_one_step(trainer, clients, shift=0)
    except _NearMiss:
        _compare_one_step(trainer, clients, shift=SHIFT)


def _compare_one_step(trainer: StackedTrainer, clients: Sequence[Samples], shift: float) -> None:
    model = trainer.sequential.model
    works = [trainer.work(turn) for turn in _turns(trainer, clients, shift)]
    (stack,) = trainer.stacks_of(works)
    _on_one_thread(stack)
    for row, (work, expected) in enumerate(zip(works, _turns(trainer, clients, shift), strict=True)):
        pairs = zip(stack.optimizer.gradients, model.layout.parameters, strict=True)
        found = [torch.zeros(shape, device=model.device) if own is None else own[row] for own, (_, shape) in pairs]
        _compare(work.turn, found, expected, _sequential_gradients(trainer, expected))


def _on_one_thread(stack: Stack) -> None:
    """As in a round, where the number of threads decides which kernels are used."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        list(stack.train())
    finally:
        torch.set_num_threads(threads)


def _check_loading(trainer: StackedTrainer, clients: Sequence[Samples]) -> None:
    if with_code := next((samples for samples in clients if stored_rows(samples) is None), None):
        records = loaded_batches(with_code, torch.arange(min(len(with_code), SHAPES_SEEN)).split(1))
        if len({record.form for record in records}) > 1:
            raise Untraceable("its batches differ in shape")
        trainer.limit_read_ahead(sum(tensor.nbytes for tensor in records[0].tensors))


def _turns(trainer: StackedTrainer, clients: Sequence[Samples], shift: float = 0) -> list[Turn]:
    """Two with other examples and other weights, so that a mix-up between them would show."""
    setup, streams, batching = trainer.setup, Streams(0, 1), trainer.setup.batchings[0]
    nudge = streams.shared("proof").normal_like(setup.initial) / 100
    nudge[setup.layout.trained_size :] = 0
    factors, positions, turns = 1 + shift * nudge.sign(), torch.arange(batching.records), []
    for seed, (weights, order) in enumerate([(setup.initial, positions), (setup.initial + nudge, positions.flip(0))]):
        turns.append(Turn.on_trial(weights * factors, setup.layout, clients[0], batching, Streams(seed, 1)))
        turns[-1].epochs = [[order[: batching.batch_size]]]
    return turns


def _sequential_gradients(trainer: StackedTrainer, turn: Turn) -> list[Tensor]:
    trained = [parameter for parameter in trainer.sequential.module.parameters() if parameter.requires_grad]
    gradients: list[Tensor] = []

    def note(*_: object) -> None:
        gradients[:] = [torch.zeros_like(p) if p.grad is None else p.grad.clone() for p in trained]

    with register_optimizer_step_post_hook(note):
        trainer.sequential.train([[turn]], Composition([]))
    return gradients


def _compare(found: Turn, gradients: list[Tensor], expected: Turn, expected_gradients: list[Tensor]) -> None:
    whole = flatten(expected_gradients)
    # A gradient that is zero but for rounding, such as that of a bias before a normalization, cannot agree.
    floor = float(whole.norm()) * TOLERANCE**2
    for (name, _), ours, theirs in zip(found.layout.parameters, gradients, expected_gradients, strict=True):
        if not (ours - theirs).norm() <= TOLERANCE * theirs.norm() + floor:
            refusal = _NearMiss if (ours - theirs).norm() <= NEAR * theirs.norm() else Untraceable
            raise refusal(f"in a stack, its first step gives {name} another gradient")
    # Adam blows such a gradient up to a whole step, so updates are compared where the gradients agree closely.
    counts = torch.ones_like(found.trained, dtype=torch.bool)
    counts[: len(whole)] = (flatten(gradients) - whole).abs() <= TOLERANCE * whole.abs()
    error, update = (found.trained - expected.trained)[counts], (expected.trained - expected.received)[counts]
    if not error.norm() <= TOLERANCE * update.norm() + torch.finfo(whole.dtype).eps * expected.received.norm():
        raise Untraceable("in a stack, its first step gives another update")
    for name in found.logged | expected.logged:
        pair = found.logged.get(name, math.inf), expected.logged.get(name, -math.inf)
        if not math.isclose(*pair, rel_tol=TOLERANCE, abs_tol=TOLERANCE**2) and not all(map(math.isnan, pair)):
            raise Untraceable(f"in a stack, its first step logs another {name}")
