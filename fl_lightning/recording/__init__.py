"""Updates that were trained elsewhere: their format, the recorder, and its adapters for Flower and NVFlare.

Importing this package loads neither Lightning, W&B, Flower nor NVFlare.
"""

from fl_lightning.recording.flower import RecordingMod
from fl_lightning.recording.reader import Recording
from fl_lightning.recording.recorder import Recorder

__all__ = ["Recorder", "Recording", "RecordingMod"]
