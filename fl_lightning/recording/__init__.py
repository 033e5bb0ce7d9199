"""Updates that were trained elsewhere: their format, the recorder, and its adapters for Flower and NVFlare.

| A recording's file | Holds |
|---|---|
| `manifest.json` | The format's name and version, 1 |
| `broadcasts/DIGEST.safetensors` | A model that the server sent, named by its content |
| `round_00001/client_NAME.safetensors` | One update. Its header has the round, client, broadcast and a digest. |
| `receipts/round_00001/client_NAME` | Nothing. It shows that the update was written, so that a loss is noticed. |

Files are written atomically and never changed, so several sites may write to one folder. A damaged or renamed file is
refused. If an update is missing, the rest is examined, and an attack that finds nothing is "not tested". Older
recordings have no receipts or digests; their gaps are told from the pattern of rounds, and damage from runs of zeros.

Importing this package loads neither Lightning, W&B, Flower nor NVFlare.
"""

from fl_lightning.recording.flower import RecordingMod
from fl_lightning.recording.reader import Recording
from fl_lightning.recording.recorder import Recorder

__all__ = ["Recorder", "Recording", "RecordingMod"]
