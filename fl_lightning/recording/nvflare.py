"""An NVFlare filter that records each training round. It needs NVFlare."""

from os import PathLike
from typing import Any

from nvflare.apis.dxo import DXO, DataKind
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
    A job holds no copy of this class, so each site must have it in its `class_allow_list`.

    Args:
        folder: The recording, on each client's machine.
        lr: The clients' learning rate, which NVFlare does not send.
        steps: Their optimizer steps in a round. What NVFlare calls steps is a weight, and often counts samples.
    """

    def __init__(self, folder: str | PathLike[str], lr: float | None = None, steps: int | None = None) -> None:
        super().__init__(supported_data_kinds=[DataKind.WEIGHTS, DataKind.WEIGHT_DIFF], data_kinds_to_filter=None)
        self.folder, self.lr, self.steps = str(folder), lr, steps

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
                self._record(dxo, received[0], received[1], fl_ctx)

    def _record(self, dxo: DXO, before: Any, number: int | None, fl_ctx: FLContext) -> None:
        if number is None:
            raise ValueError(f"the task has no {AppConstants.CURRENT_ROUND}")
        sent = {"difference" if dxo.data_kind == DataKind.WEIGHT_DIFF else "after": dxo.data}
        recorder, client = Recorder.of_run(self.folder, fl_ctx.get_job_id()), fl_ctx.get_identity_name()
        recorder.add(round=number, client=client, before=before, steps=self.steps, lr=self.lr, **sent)


def record_clients(
    recipe: Any, folder: str | PathLike[str], *, task: str = "train", lr: float | None = None, steps: int | None = None
) -> None:
    """Makes every client of a recipe record its rounds. Call it after adding the other filters.

    Args:
        recipe: An NVFlare recipe.
        folder: The recording, on each client's machine.
        task: The name of the training task.
        lr: The clients' learning rate.
        steps: Their optimizer steps in a round.
    """
    # Otherwise NVFlare copies our files into the job, and a site that forbids custom code refuses it.
    recipe._job.set_app_packages([*recipe._job.job.app_packages, "fl_lightning"])
    recipe.add_client_input_filter(RecordingFilter(folder, lr, steps), tasks=[task])
    recipe.add_client_output_filter(RecordingFilter(folder, lr, steps), tasks=[task])
