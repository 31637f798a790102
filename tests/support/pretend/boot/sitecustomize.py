"""Python imports this at start-up when its folder is on PYTHONPATH."""

import ctypes
import os

driver = ctypes.CDLL(os.environ["PRETEND_GPUS"])  # Torch looks for CUDA once, as it is imported.

from tests.support.pretend import cuda  # noqa: E402

cuda.install(driver)
