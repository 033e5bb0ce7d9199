"""Runs each case on the CPU and on the simulated device, with and without float64, and prints what differs as JSON.

It is a process of its own because the device cannot be unregistered. Arguments choose cases by a part of their name.
"""

import gc
import json
import sys
import traceback
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from device_cases import CASES, HOST, USED, differences, result_of
from second_device import BACKEND, DEVICE

from fl_lightning.callbacks.attacks.membership import final_model
from fl_lightning.engine.accelerate.kernels import products
from fl_lightning.engine.accelerate.tracing import watch
from fl_lightning.engine.devices import precise_device

# The device's kernels are written in Python, and must not be taken for the code of a user's step.
watch.TRUSTED.add("second_device")
# The CPU must round as the device does, or a last bit can move a weight by a whole level of the quantizer.
products.kernel = lambda: None
# Each further step makes the same calls, and the device's are slow.
final_model.REFERENCE_STEPS = 5


def faults(case, expected, *, has_float64):
    BACKEND.has_float64, BACKEND.operations = has_float64, 0
    precise_device.cache_clear()
    try:
        found = differences(result_of(case, DEVICE), expected, tolerance=1e-4)
    except Exception:
        return [traceback.format_exc()]
    return found if BACKEND.operations else [*found, "nothing ran on the device"]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    gc.freeze()  # The modules' objects would be walked at each of the many collections.
    report = {"with float64": {}, "without float64": {}}
    for name, case in CASES.items():
        if any(word in name for word in sys.argv[1:] or [""]):
            expected = result_of(case, HOST)
            for kind, found in report.items():
                found[name] = faults(case, expected, has_float64=kind == "with float64")
    print(json.dumps(report | {"callbacks": sorted(USED)}))
