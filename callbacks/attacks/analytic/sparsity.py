"""Separates the examples in a linear layer's update by where ReLU left zeros (after SPEAR, Dimitrov et al. 2024).

The update of B examples is D^T X, with their inputs in the rows of X and their output gradients in those of D. Its
singular vectors give both up to a B x B matrix. The right one makes D zero wherever the inputs that it implies switch
a unit off. Inputs that are alone in a row are taken out first. For the rest, that matrix is found by maximum
likelihood, and then made exact by solving for those zeros.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fl_lightning import Stream

STARTS, ITERATIONS, LEARNING_RATE = 6, 350, 0.15
ZERO_WIDTH, GATE_WIDTH = (0.5, 0.05), (0.55, 0.05)
"""What counts as zero, and how soft a unit's threshold is: at the start of a search and at its end."""
MOST_TRIED = 512
LEFT_OVER = 1e-3
"""A row that shrinks to this share of its length, once the known inputs are taken out, holds nothing else."""
UNITS_PER_EXAMPLE = 3
"""With fewer active units than this, too few zeros are left to tell the examples apart."""


class Separated(NamedTuple):
    """The inputs, one a row, and whether they are known to be right."""

    inputs: Tensor
    exact: bool


@dataclass(frozen=True)
class _Factors:
    """An update as `left @ right`. An input is `coefficients @ right`, which ends in the bias's input of 1.

    Args:
        gates: For each of the layer's known states, what turns coefficients into the units' pre-activations.
    """

    left: Tensor
    right: Tensor
    gates: Tensor

    @classmethod
    def of(cls, update: Tensor, states: Tensor, examples: int, most: int) -> Self | None:
        """None unless the update has a low rank, and stands clear of its noise."""
        lengths = update.norm(dim=1)
        active = lengths > 1e-4 * lengths.max()
        most = min(most, examples, int(active.sum()) // UNITS_PER_EXAMPLE, update.shape[1] - 1)
        if most < 1:
            return None
        _, values, right = torch.linalg.svd(update[active], full_matrices=False)
        rank = int((values[:most] > (2 if examples == most else 10) * values[most]).sum())
        if values[:rank].square().sum() < 0.95 * values.square().sum():
            return None
        right = right[:rank]
        if right[:, -1].norm() < 1e-6:
            return None
        return cls(F.normalize(update[active], dim=1) @ right.T, right, states[:, active] @ right.T)

    def pre_activations(self, coefficients: Tensor) -> Tensor:
        """The largest in any state: a unit that fired in one step has left its mark."""
        return torch.einsum("...bk,suk->s...bu", coefficients, self.gates.to(coefficients)).amax(0)

    def gradients(self, coefficients: Tensor) -> Tensor:
        """The rows of D that go with these inputs, at unit length."""
        left = self.left.T.to(coefficients).expand(len(coefficients), -1, -1)
        return F.normalize(torch.linalg.solve_ex(coefficients.mT, left).result, dim=2)


def separate(
    update: Tensor, states: Tensor, examples: int, stream: Stream, *, searches: int, most: int
) -> Separated | None:
    """The inputs of a layer that a ReLU follows, or None where the update is not of a low rank.

    Args:
        update: The weight's increment, with the bias's as a last column.
        states: The layer's weights in the same form, stacked: before training and, with several steps, after it.
        examples: The most examples that can be in the update.
        stream: Draws the starts.
        searches: How often to start afresh, until two starts agree.
        most: The most examples that are worth the search's time.
    """
    known, lengths = update[:0, :-1], update.norm(dim=1)
    while searches and (factors := _Factors.of(update, states, examples - len(known), most)):
        inputs, duals = _alone_in_a_row(factors)
        if not len(inputs):
            rest = _searched(factors, stream, searches)
            return Separated(torch.cat([known, rest.inputs]), rest.exact)
        # Without these examples, further ones are alone in their rows.
        known, update = torch.cat([known, inputs[:, :-1]]), update - update @ duals.T @ inputs
        update = update * (update.norm(dim=1) > LEFT_OVER * lengths)[:, None]
    return Separated(known, exact=len(known) == examples or not update.any()) if len(known) else None


def _alone_in_a_row(factors: _Factors) -> tuple[Tensor, Tensor]:
    """The inputs that some row is a multiple of, and for each the vector that reads its share off any row.

    That share is zero in every row whose unit the input switches off. For a mixture, no vector gives those zeros.
    """
    left, rank = factors.left, len(factors.right)
    if rank == 1:
        return factors.right[:0], factors.right[:0]
    coefficients = (left / (left @ factors.right[:, -1])[:, None]).nan_to_num(0, 0, 0)
    directions = F.normalize(coefficients, dim=1)
    repeats = (torch.cdist(directions, directions) < 1e-4).sum(1)
    tried = repeats.argsort(descending=True, stable=True)[:MOST_TRIED]
    coefficients, off = coefficients[tried], factors.pre_activations(coefficients[tried]) < 0
    grams = off.double() @ (left[:, :, None] * left[:, None]).flatten(1)
    values, vectors = torch.linalg.eigh(grams.view(-1, rank, rank))
    duals = vectors[..., 0]
    shares = (duals @ left.T).abs()
    fires_as_implied = ((shares < 1e-3 * shares.amax(1, keepdim=True)) == off).all(1)
    one_vector_fits = (values[:, 0] < 1e-5 * values[:, 1]) & (values[:, 1] > 1e-9) & (off.sum(1) > rank)
    sure = one_vector_fits & (fires_as_implied | (repeats[tried] > 1))
    coefficients, duals = coefficients[sure], duals[sure]
    first = ~((duals @ duals.T).abs() > 1 - 1e-6).tril(-1).any(1)
    coefficients, duals = coefficients[first], duals[first]
    duals = duals / (duals * coefficients).sum(1, keepdim=True)
    # An input has no share of another, so one that seems to is a mixture after all.
    pure = (coefficients @ duals.T - torch.eye(len(duals))).abs().sum(1) < 0.02
    return coefficients[pure] @ factors.right, duals[pure] @ factors.right


def _searched(factors: _Factors, stream: Stream, searches: int) -> Separated:
    if len(factors.right) == 1:
        return Separated(factors.right[:, :-1] / factors.right[:, -1:], exact=True)
    found, agreed = [], False
    for _ in range(searches):
        found.append(_solve_for_zeros(factors, _search(factors, stream)))
        solutions = torch.cat(found)
        solutions = solutions[_misfit(factors, solutions).argsort()]
        distances = torch.cdist(solutions[0], solutions[1]).amin(1) / solutions[0].norm(dim=1)
        if agreed := bool(distances.max() < 1e-3):
            break
    return Separated((solutions[0] @ factors.right)[:, :-1].nan_to_num(0, 0, 0), exact=agreed)


@torch.enable_grad()
def _search(factors: _Factors, stream: Stream) -> Tensor:
    """Several guesses at the inputs' coefficients, each annealed from a random simplex around the rows' ratios."""
    rank, ones = len(factors.right), factors.right[:, -1]
    plane = torch.linalg.svd(ones[None]).Vh[1:]
    ratios = (factors.left / (factors.left @ ones)[:, None]).nan_to_num(0, 0, 0) @ plane.T
    middle = ratios.median(0).values
    spread = float((ratios - middle).norm(dim=1).quantile(0.25).clamp(min=1e-3)) / math.sqrt(rank - 1)
    centre, axes = (ones / ones.square().sum() + middle @ plane).float(), (spread * plane).float()
    unit_spreads = (factors.gates[0].float() @ axes.T).norm(dim=1).clamp(min=1e-12)

    corners = torch.linalg.qr(stream.normal_like(torch.empty(STARTS, rank, rank - 1))).Q * math.sqrt(rank)
    corners = (corners * torch.linspace(1, 2, STARTS).view(-1, 1, 1)).requires_grad_()
    optimizer = torch.optim.Adam([corners], betas=(0.9, 0.99))
    for iteration in range(ITERATIONS):
        progress = iteration / ITERATIONS
        zero_width, gate_width = (first * (last / first) ** progress for first, last in (ZERO_WIDTH, GATE_WIDTH))
        coefficients = centre + corners @ axes
        firing = factors.pre_activations(coefficients) / (unit_spreads * gate_width)
        loss = _negative_log_likelihood(factors.gradients(coefficients), firing, zero_width)
        corners.grad = torch.autograd.grad(loss.sum(), corners)[0].nan_to_num(0, 0, 0)
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(1, 2 * (1 - progress))
        optimizer.step()
    return (centre + corners.detach() @ axes).double()


def _negative_log_likelihood(gradients: Tensor, firing: Tensor, zero_width: float) -> Tensor:
    """A gradient is Laplace distributed: narrowly where its unit is off, and widely where it is on."""
    sizes = gradients.abs() * math.sqrt(gradients.shape[2])
    off = F.logsigmoid(-firing) - sizes / zero_width - math.log(zero_width)
    on = F.logsigmoid(firing) - 0.7 * sizes + math.log(0.7)
    # The change of variables. Without it every row would become the same sparse one.
    log_volume = torch.linalg.slogdet(gradients @ gradients.mT).logabsdet / 2
    return -torch.logaddexp(off, on).mean(2).sum(1) - log_volume


def _solve_for_zeros(factors: _Factors, coefficients: Tensor) -> Tensor:
    """Reweighted least squares for the zeros that the inputs call for, and then the inputs that follow from them."""
    left, ones = factors.left, factors.right[:, -1]
    ridge = 1e-3 * left.T @ left
    for iteration in range(10):
        gradients = factors.gradients(coefficients)
        weights = (factors.pre_activations(coefficients) < 0) / (gradients.square() + (0.03 * 0.4**iteration) ** 2)
        normal_matrices = (left.T * weights[:, :, None]) @ left + ridge
        directions = torch.linalg.solve_ex(normal_matrices, (gradients @ left)[..., None]).result[..., 0]
        coefficients = torch.linalg.inv_ex(F.normalize(directions, dim=2).mT).inverse
        coefficients = coefficients / (coefficients @ ones)[..., None]
    return coefficients


def _misfit(factors: _Factors, coefficients: Tensor) -> Tensor:
    firing = 8 * factors.pre_activations(coefficients).sign()
    return _negative_log_likelihood(factors.gradients(coefficients), firing, 0.01).nan_to_num(math.inf)
