"""Client-level differential privacy (McMahan et al. 2018)."""

from dataclasses import dataclass
from typing import Literal

from fl_lightning import Claim, Commit, Gaussian, MeanUpdate, Message, Server, Setup, Turn, setting
from fl_lightning.callbacks.defenses import guarantees, update_clipping
from fl_lightning.callbacks.defenses.gaussian import GaussianDefense
from fl_lightning.callbacks.defenses.guarantees import refuse_batch_norm, warn_of_large_delta


@dataclass(kw_only=True, eq=False)
class ClientDP(GaussianDefense):
    """Clips each client's increment and adds noise, so that no whole client can be told from the result.

    With `noise_at="server"` the noise goes on the sum, once. That is cheap, and protects only from those who see the
    global model: the server and a tap on a link see updates without noise. With `noise_at="client"` each update is
    noised before it leaves, which holds against the server and costs far more accuracy. Clients count equally.

    Example:
        Federation(clients=100, callbacks=[ClientDP(clip=0.5, target_epsilon=5)])
    """

    key = "client_dp"
    contract = update_clipping.CONTRACT

    noise_at: Literal["server", "client"] = setting("server", "Who adds the noise")

    def on_federation_start(self, setup: Setup) -> None:
        refuse_batch_norm(setup.architecture, self.key)
        cohorts, central = setup.cohorts, update_clipping.CentralNoise(self, setup, "client_dp")
        warn_of_large_delta(self.delta, cohorts.clients, "client", self.key)
        guarantees.warn_of_shared_records(setup, self.key)
        self._central = central if self.noise_at == "server" else None

        def plans(rounds: int) -> list[tuple[Gaussian, ...]]:
            # The server knows the cohort, so sampling hides nothing from it.
            if self._central and cohorts.poisson:
                return [(Gaussian(1.0, cohorts.rate, rounds),)]
            sensitivity = central.sensitivity if self._central else 1
            return [(Gaussian(1 / sensitivity, 1.0, max(1, *cohorts.appearances(setup.streams, rounds))),)]

        if self._central:
            self._open(setup, central.claim("client-level DP at the server", self.delta), central.obstacle, plans)
        else:
            mechanism = "client-level DP at each client"
            claim = Claim(
                mechanism=mechanism, unit="client", neighbouring="zero out", against="server", delta=self.delta
            )
            self._open(setup, claim, None, plans)

    def on_upload(self, message: Message, turn: Turn) -> None:
        message.values = update_clipping.clipped(message.values, self.clip)
        if not self._central:
            noise = turn.streams.private("client_dp", turn.client).normal_like(message.values)
            message.values = message.values + self.sigma * self.clip * noise
            guarantees.hide_trained_model(turn, message.vector())

    def on_receive(self, update: Message, server: Server) -> None:
        if self._central and self._central.clips_again:
            update.values = update_clipping.clipped(update.values, self.clip)

    def on_release(self, total: MeanUpdate, server: Server) -> None:
        if self._central:
            self._central.release(total, server, self.sigma * self.clip)

    def on_commit(self, commit: Commit) -> None:
        if self._central:
            self._central.spend(commit, self.sigma)
        else:
            for client in commit.cohort:
                commit.ledger.spend(self.key, Gaussian(self.sigma), client)
        self._log(commit)
