"""The mechanisms that a search can tune. A new one is one entry in `MECHANISMS`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Mechanism:
    """A defence with `target_epsilon`, `delta` and `clip`.

    Args:
        label: Names it on a page.
        key: The callback that adds the noise.
        units: What it can protect. One that protects clients clips their updates, and any other their gradients.
        against: The adversary of its statement.
        settings: Its fixed arguments.
        companions: The callbacks that it needs beside it.
        one_noise: Whether the clients' sum holds one noise in all, and not one from each client.
        one_step: Whether a client may take only one step of plain SGD in a round.
    """

    label: str
    key: str
    units: tuple[str, ...]
    against: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    companions: tuple[str, ...] = ()
    one_noise: bool = False
    one_step: bool = False

    @property
    def clips_updates(self) -> bool:
        return "client" in self.units


MECHANISMS = {
    "dp_sgd": Mechanism(label="DP-SGD", key="dp_sgd", units=("record", "patient"), against="server"),
    "dp_sgd_shared": Mechanism(
        label="DP-SGD with shared noise",
        key="dp_sgd",
        units=("record", "patient"),
        against="curious server",
        settings={"noise_at": "shared"},
        companions=("secure_aggregation",),
        one_noise=True,
        one_step=True,
    ),
    "client_dp": Mechanism(
        label="Client DP at the server", key="client_dp", units=("client",), against="global model", one_noise=True
    ),
    "client_dp_adaptive": Mechanism(
        label="Client DP at the server, with an adaptive clip",
        key="client_dp",
        units=("client",),
        against="global model",
        settings={"clip_quantile": 0.2},
        one_noise=True,
    ),
    "client_dp_shared": Mechanism(
        label="Client DP with shared noise",
        key="client_dp",
        units=("client",),
        against="curious server",
        settings={"noise_at": "shared"},
        companions=("secure_aggregation",),
        one_noise=True,
    ),
    "client_dp_local": Mechanism(
        label="Client DP at each client",
        key="client_dp",
        units=("client",),
        against="server",
        settings={"noise_at": "client"},
    ),
}
