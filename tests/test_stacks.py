"""Looking at the threads' stacks never hangs."""

import gc
import subprocess
import sys

from abreast.stacks import innermost_frames

# With every threshold in turn, some collection falls within the look at the stacks.
PROGRAM = """
import gc, threading
from abreast.errors import script_line

class Garbage:
    def __init__(self):
        self.cycle, self.local = self, threading.local()

for threshold in range(1, 200):
    gc.collect(0)
    gc.set_threshold(threshold)
    for _ in range(20):
        Garbage()
        line = script_line()
print(line, gc.isenabled())
"""


def test_garbage_that_holds_a_thread_local_causes_no_deadlock():
    ended = subprocess.run(
        [sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=120, check=True
    )
    assert ended.stdout == "<string>:14 True\n"


def test_a_collector_that_the_script_has_disabled_stays_so():
    gc.disable()
    try:
        assert innermost_frames()
        assert not gc.isenabled()
    finally:
        gc.enable()
