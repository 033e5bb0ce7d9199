from .engine.api.callback import FederatedCallback as FederatedCallback
from .engine.api.contract import Capability as Capability, Contract as Contract, Stage as Stage
from .engine.bridge.trainer_bridge import TrainerBridge as TrainerBridge
from .engine.data.samples import FederatedData as FederatedData
from .engine.federation import Federation as Federation
from .settings import setting as setting
