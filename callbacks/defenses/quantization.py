"""Dynamic uniform quantization (Chakrabarti and Maity)."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fl_lightning import (
    Capability,
    Commit,
    Contract,
    FederatedCallback,
    Finding,
    Message,
    Server,
    Setup,
    Stage,
    Turn,
    setting,
)

SMALLEST_RANGE = 1e-30
"""Updates of zero never saturate, and would zoom in until the step underflows."""


def encode(values: Tensor, beta: float, bits: int) -> Tensor:
    """Eq. 5: the index of each value's cell among 2^bits equal cells of [-beta, beta]."""
    cells = values.to(torch.float64, copy=True).div_(2 * beta / 2**bits).floor_().add_(2 ** (bits - 1))
    return cells.clamp_(0, 2**bits - 1).to(torch.uint8 if bits <= 8 else torch.int32 if bits < 32 else torch.int64)


def decode(codes: Tensor, beta: float, bits: int) -> Tensor:
    """Eq. 6: the middle of each cell. It is affine, so a weighted mean of codes decodes to the mean of the values."""
    return codes.to(torch.float64, copy=True).add_(0.5 - 2 ** (bits - 1)).mul_(2 * beta / 2**bits)


def _decoded(message: Message, beta: float, bits: int) -> Tensor:
    """A sparse message holds each code plus one, and zero for a value that was left out."""
    if not message.sparse:
        return decode(message.values, beta, bits)
    return decode(message.values - 1, beta, bits) * (message.values != 0)


@dataclass(kw_only=True, eq=False)
class DynamicQuantization(FederatedCallback):
    """Sends each value as a code of a few bits, in a range that follows the updates.

    Runs at the client's upload. It cuts the uplink to `bits` a value plus one saturation bit, and defeats an
    eavesdropper who does not decode. It gives no epsilon, does not stop one who calibrates the range, and hides
    nothing from the server. Buffers travel unquantized. With both zooms at 1 it is the paper's static baseline.

    Example:
        Trainer(callbacks=[DynamicQuantization(bits=8)])
    """

    key = "quantization"

    bits: int = setting(8, "Bits for each value", at_least=1, at_most=32)
    beta: float = setting(1.0, "The first range is [-beta, beta]", above=0)
    zoom_out: float = setting(1.1, "Factor on beta after a round in which a value fell outside", at_least=1)
    zoom_in: float = setting(0.9, "Factor on beta after any other round", above=0, at_most=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.range = self.beta

    @property
    def contract(self) -> Contract:
        static = {Capability.ISOLATED_UPDATES} if self.zoom_out == self.zoom_in == 1 else set()
        codes = {Capability.REAL_VALUES}
        return Contract(Stage.QUANTIZE, needs=codes, removes=codes, keeps={Capability.LINEAR_SUM, *static})

    def on_federation_start(self, setup: Setup) -> None:
        self.range = self.beta
        self._summed_as_codes = bool(setup.removers(Capability.INDIVIDUAL_UPDATES))

    def announce(self) -> Mapping[str, float]:
        return {"range": self.range}

    def on_upload(self, message: Message, turn: Turn) -> None:
        values, codes = message.values, encode(message.values, self.range, self.bits)
        message.values, message.code_bits = codes, self.bits
        message.flags["saturated"] = float(values.abs().max()) > self.range
        # A sum of codes would not show which values each client left out, so all of them are sent.
        message.sparse = message.sparse and not self._summed_as_codes
        if message.sparse:
            message.values = (codes.long() + 1) * (values != 0)
        error = _decoded(message, self.range, self.bits).sub_(values)
        turn.record(self).update(saturated=message.flags["saturated"], error=float(error @ error))

    def on_decode(self, message: Message, server: Server) -> None:
        self.on_overheard(message, informed=True)

    def on_overheard(self, message: Message, informed: bool) -> None:
        message.values = _decoded(message, self.range if informed else self.beta, self.bits)
        message.code_bits = None

    def on_commit(self, commit: Commit) -> None:
        if records := list(commit.notes.records.values()):
            saturated = sum(record["saturated"] for record in records) / len(records)
            commit.log("saturated", saturated)
            commit.log("error", sum(record["error"] for record in records) / len(records))
            self.range = max(self.range * (self.zoom_out if saturated else self.zoom_in), SMALLEST_RANGE)
        commit.log("beta", self.range)

    def findings(self, metrics: Mapping[str, Any]) -> Iterable[Finding]:
        if "beta" in metrics:
            text = f"{self.bits} bits a value; the range ended at ±{metrics['beta']:.3g}. This proves no privacy."
            yield Finding("Quantization", text)

    def state_dict(self) -> dict[str, Any]:
        return {"range": self.range}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.range = state_dict["range"]
