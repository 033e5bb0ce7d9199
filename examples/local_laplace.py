"""A new defence with an epsilon. Use it with: callbacks.laplace.class_path=examples/local_laplace.py:LocalLaplace"""

from dataclasses import dataclass

import fl_lightning as fl


@dataclass(kw_only=True, eq=False)
class LocalLaplace(fl.FederatedCallback):
    """Each client clips its update in the L1 norm, and adds Laplace noise."""

    contract = fl.Contract(
        fl.Stage.CLIP,
        needs={fl.Capability.UPDATE_CLIPPING, fl.Capability.EQUAL_WEIGHTS, fl.Capability.NO_BUFFERS},
        removes={fl.Capability.UPDATE_CLIPPING},
    )

    clip: float = fl.setting(1.0, "The largest L1 norm of an update", above=0)
    epsilon: float = fl.setting(0.5, "What a client spends in each round that it is in", above=0)

    def on_federation_start(self, setup: fl.Setup) -> None:
        claim = fl.Claim(mechanism="Laplace noise", unit="client", neighbouring="zero out", against="server", delta=0)
        setup.ledger.open(self.key, claim)

    def on_upload(self, message: fl.Message, turn: fl.Turn) -> None:
        clipped = message.values * self.clip / max(float(message.values.double().abs().sum()), self.clip)
        first, second = 1 - turn.streams.private("laplace", turn.client).uniform(2 * len(clipped)).view(2, -1)
        scale = self.clip / self.epsilon
        noisy = clipped.cpu().double() / scale + (first / second).log()
        # The last bits of a noisy float can give away the value under the noise, so they are rounded off.
        message.values = (noisy.round(decimals=3) * scale).to(clipped)

    def on_commit(self, commit: fl.Commit) -> None:
        for client in commit.cohort:
            commit.ledger.spend_pure(self.key, self.epsilon, client)
        commit.log("epsilon", commit.ledger.epsilon(self.key))
