"""A Lightning client inside Flower, whose DP-SGD spends one budget over all rounds and restarts."""

import json
from collections.abc import Callable
from pathlib import Path

import lightning as L
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch.utils.data import DataLoader

from fl_lightning.callbacks import DPSGD


def client_app(
    build: Callable[[], L.LightningModule], load: Callable[[Context], DataLoader], noise_multiplier: float, clip: float
) -> ClientApp:
    """Start each node with `--node-config 'budget="budget.json"'`. Flower's own state does not outlive a node."""
    app = ClientApp()

    @app.train()
    def train(message: Message, context: Context) -> Message:
        module, loader, budget = build(), load(context), Path(str(context.node_config["budget"]))
        module.load_state_dict(message.content["arrays"].to_torch_state_dict())
        dp = DPSGD(noise_multiplier=noise_multiplier, clip=clip)
        if budget.exists():
            dp.load_budget_state(json.loads(budget.read_text()))
        L.Trainer(max_epochs=1, callbacks=[dp], barebones=True).fit(module, DPSGD.poisson(loader))

        # The budget is stored before the update leaves, so that a crash can never forget a round that was sent.
        budget.with_suffix(".part").write_text(json.dumps(dp.budget_state()))
        budget.with_suffix(".part").replace(budget)
        metrics = MetricRecord({"num-examples": len(loader.dataset), "epsilon": dp.epsilon})
        return Message(RecordDict({"arrays": ArrayRecord(module.state_dict()), "metrics": metrics}), reply_to=message)

    return app
