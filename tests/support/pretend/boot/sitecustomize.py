"""Python imports this at start-up when its folder is on PYTHONPATH."""

import importlib

# In this order, because torch looks for CUDA once, as it is imported.
importlib.import_module("tests.support.pretend.driver")
importlib.import_module("tests.support.pretend.cuda").install()
