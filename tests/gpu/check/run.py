"""The process of one case."""

import faulthandler
import importlib
import os
import signal
import sys

faulthandler.register(signal.SIGUSR1)

from tests.gpu.check import results  # noqa: E402

module, name = sys.argv[1].split(".")
# Two replicas on one GPU would use Gloo, and leave NCCL untried. The large models keep to Gloo:
# each of their hundreds of collectives would spin until its peer got a turn on the card.
if results.gpus() == [0, 0] and module != "models":
    os.environ.setdefault("ABREAST_TRANSPORT", "nccl")
function = getattr(importlib.import_module(f"tests.gpu.check.{module}"), name)
if module == "faults":
    results.check(name.replace("_", " "), function)
else:
    function(*sys.argv[2:])
