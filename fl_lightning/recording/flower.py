"""A Flower client mod that records each training round. It works on Flower's objects without importing Flower."""

from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from typing import Any

from fl_lightning.recording.format import State, update_path
from fl_lightning.recording.recorder import Recorder, copied, never_failing

ROUND_KEYS = ("server_round", "current_round", "round")
EXAMPLES_KEYS = ("num_examples", "num_samples")
STEPS_KEYS = ("num_steps", "steps")
LR_KEYS = ("lr", "learning_rate")


class RecordingMod:
    """Records what a Flower client receives and sends, under the Message API or as a `NumPyClient`.

    It changes no message, and a failure to record is only logged. List it first, so that it sees the reply as the
    other mods leave it.

    Args:
        folder: The recording, on the client's machine.
        client: The client's name. By default, its `partition-id`, or else its node's id.

    Example:
        app = ClientApp(mods=[RecordingMod("/data/recording")])
    """

    def __init__(self, folder: str | PathLike[str], client: str | int | None = None) -> None:
        self.folder, self.client = folder, client

    def __call__(self, message: Any, context: Any, call_next: Callable[[Any, Any], Any]) -> Any:
        before, settings = None, {}
        with never_failing():
            # Copied now, since the client may take the arrays out of the message.
            if message.metadata.message_type.partition(".")[0] == "train" and message.content.array_records:
                settings = _plain(message.content.config_records.values())
                before = _model_in(message.content.array_records)
        reply = call_next(message, context)
        with never_failing():
            if before is not None and not reply.has_error():
                self._record(before, settings, message, reply, context)
        return reply

    def _record(self, before: State, settings: Mapping[str, Any], message: Any, reply: Any, context: Any) -> None:
        reported = _plain([*reply.content.config_records.values(), *reply.content.metric_records.values()])
        known = {**_plain([context.run_config]), **settings, **reported}
        recorder = Recorder(self.folder)
        client = context.node_config.get("partition-id", context.node_id) if self.client is None else self.client
        number = _first(settings, ROUND_KEYS)
        if number is None:
            group = str(message.metadata.group_id)
            number = int(group) if group.isdecimal() else _next_round(recorder, str(client))
        recorder.add(
            round=int(number),
            client=client,
            before=before,
            after=_model_in(reply.content.array_records),
            examples=_first(reported, EXAMPLES_KEYS),
            steps=_first(reported, STEPS_KEYS),
            lr=_first(known, LR_KEYS),
        )


def _model_in(records: Mapping[str, Any]) -> State:
    """The record under the usual key, or else the largest."""
    if not records:
        raise ValueError("the reply holds no arrays; is another mod, such as secure aggregation, hiding them?")
    record = records["arrays"] if "arrays" in records else max(records.values(), key=lambda own: own.count_bytes())
    return copied({name: array.numpy() for name, array in record.items()})


def _plain(records: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Flower's apps spell a key with hyphens or with underscores."""
    return {name.replace("-", "_"): value for record in records for name, value in record.items()}


def _first(values: Mapping[str, Any], keys: Iterable[str]) -> Any:
    return next((values[key] for key in keys if isinstance(values.get(key), int | float)), None)


def _next_round(recorder: Recorder, client: str) -> int:
    """For a server that does not say which round it is."""
    number = 1
    while update_path(recorder.folder, number, client).exists():
        number += 1
    return number
