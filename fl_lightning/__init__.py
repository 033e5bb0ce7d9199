"""Learn what a federated learning set-up leaks, and what protecting it costs."""

from typing import TYPE_CHECKING

from fl_lightning._lazy import lazy_exports

if TYPE_CHECKING:
    from fl_lightning.engine.bridge import TrainerBridge
    from fl_lightning.engine.callback import FederatedCallback
    from fl_lightning.engine.contract import Capability, Contract, Stage
    from fl_lightning.engine.data import FederatedData
    from fl_lightning.engine.federation import Federation
    from fl_lightning.settings import setting

__all__ = [
    "Capability",
    "Contract",
    "FederatedCallback",
    "FederatedData",
    "Federation",
    "Stage",
    "TrainerBridge",
    "setting",
]

_HOMES = {
    "Capability": "engine.contract",
    "Contract": "engine.contract",
    "FederatedCallback": "engine.callback",
    "FederatedData": "engine.data",
    "Federation": "engine.federation",
    "Stage": "engine.contract",
    "TrainerBridge": "engine.bridge",
    "setting": "settings",
}
__getattr__ = lazy_exports(__name__, _HOMES)
