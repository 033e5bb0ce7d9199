"""An NVFlare filter that records each training round. This is the only module that needs NVFlare."""

from os import PathLike
from typing import Any

from nvflare.apis.dxo import DXO, DataKind, MetaKey
from nvflare.apis.dxo_filter import DXOFilter
from nvflare.apis.fl_constant import FilterKey, FLContextKey
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable
from nvflare.app_common.app_constant import AppConstants

from fl_lightning.recording.recorder import Recorder, copied, never_failing

RECEIVED = "fl_lightning.received"
"""Where the task's context keeps the model. A deployed job builds one filter for each direction."""


class RecordingFilter(DXOFilter):
    """Records what an NVFlare client receives and sends, whether that is weights or their difference.

    It changes nothing that is sent, and a failure to record is only logged. It must filter both the task's data and
    its result, and be the last filter of the result, so that it sees what leaves the site. `record_clients` does that.

    Args:
        folder: The recording, on each client's machine.
        lr: The clients' learning rate, which NVFlare does not send.
    """

    def __init__(self, folder: str | PathLike[str], lr: float | None = None) -> None:
        super().__init__(supported_data_kinds=[DataKind.WEIGHTS, DataKind.WEIGHT_DIFF], data_kinds_to_filter=None)
        self.folder, self.lr = str(folder), lr

    def process_dxo(self, dxo: DXO, shareable: Shareable, fl_ctx: FLContext) -> None:
        with never_failing():
            direction, received = fl_ctx.get_prop(FLContextKey.FILTER_DIRECTION), fl_ctx.get_prop(RECEIVED)
            if direction == FilterKey.IN or (direction is None and received is None):
                received = copied(dxo.data), shareable.get_header(AppConstants.CURRENT_ROUND)
                fl_ctx.set_prop(RECEIVED, received, private=True, sticky=False)
            elif received is None:
                raise ValueError("the filter did not see the model arrive; add it as an input filter too")
            else:
                fl_ctx.set_prop(RECEIVED, None, private=True, sticky=False)
                self._record(dxo, received[0], received[1], fl_ctx.get_identity_name())

    def _record(self, dxo: DXO, before: Any, number: int | None, client: str) -> None:
        if number is None:
            raise ValueError(f"the task has no {AppConstants.CURRENT_ROUND}")
        sent = {"difference" if dxo.data_kind == DataKind.WEIGHT_DIFF else "after": dxo.data}
        steps = dxo.get_meta_prop(MetaKey.NUM_STEPS_CURRENT_ROUND)
        Recorder(self.folder).add(round=number, client=client, before=before, steps=steps, lr=self.lr, **sent)


def record_clients(recipe: Any, folder: str | PathLike[str], *, task: str = "train", lr: float | None = None) -> None:
    """Makes every client of a recipe record its rounds. Call it after adding the other filters.

    Args:
        recipe: An NVFlare recipe.
        folder: The recording, on each client's machine.
        task: The name of the training task.
        lr: The clients' learning rate.
    """
    recipe.add_client_input_filter(RecordingFilter(folder, lr), tasks=[task])
    recipe.add_client_output_filter(RecordingFilter(folder, lr), tasks=[task])
