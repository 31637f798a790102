"""Finds out where a thread spends its time outside split calls, by looking at its stack."""

import enum
import threading
import time
import traceback
from collections import Counter
from collections.abc import Mapping
from types import CodeType, FrameType
from typing import NamedTuple

from abreast import torch_private
from abreast.errors import PACKAGE, is_user_file
from abreast.runtime.turns import in_split_call
from abreast.stacks import innermost_frames

INTERVAL_SECONDS = 0.002
MOST_INTERVALS = 4
"""A sample that comes late counts for at most this many intervals."""
_RUNS_A_CALL = (f"{PACKAGE}dispatch", f"{PACKAGE}runtime")


class Activity(enum.Enum):
    """What a thread is doing outside the calls of parallelized models."""

    LOADING = "it waits for a DataLoader"
    MODULE = "it is in the call of a plain module"
    METHOD = "it is in a method of a parallelized model that is not split as a whole"
    OTHER = "anything else"


class Sample(NamedTuple):
    """One look at a thread's stack."""

    activity: Activity
    name: str
    """The name of the module's class, or of the method."""
    where: str
    """The user's file and line."""


class StackSampler:
    """Samples the stack of the thread that creates it, from a background thread.

    Args:
        seconds: Sampling ends after this long, unless `stop` ends it sooner.
        methods: The names of the parallelized models' methods, by their code.
    """

    def __init__(self, seconds: float, methods: Mapping[CodeType, str]) -> None:
        self.samples: Counter[Sample | None] = Counter()
        """None counts the samples that were taken inside a parallelized model's call."""
        self._sampled_thread = threading.get_ident()
        self._methods = methods
        self._deadline = time.monotonic() + seconds
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._run, name="abreast-sampler", daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    @property
    def count(self) -> int:
        return sum([*self.samples.values()])  # A copy, since the sampling thread may add a key.

    def stop(self) -> None:
        self._done.set()
        self._thread.join()

    def _run(self) -> None:
        last = time.monotonic()
        while not self._done.wait(INTERVAL_SECONDS):
            now = time.monotonic()
            if now >= self._deadline:
                return
            # Python code holds the GIL for longer than an interval, and a kernel does not. So that
            # both count alike, a sample counts for the time since the last one, within a limit.
            intervals = min(round((now - last) / INTERVAL_SECONDS), MOST_INTERVALS)
            last = now
            sample = self._sample(innermost_frames().get(self._sampled_thread))
            self.samples[sample] += intervals

    def _sample(self, innermost: FrameType | None) -> Sample | None:
        if innermost is None or in_split_call():
            return None
        stack = [*traceback.walk_stack(innermost)][::-1]
        if any(frame.f_code.co_filename.startswith(_RUNS_A_CALL) for frame, _ in stack):
            return None
        activity = Activity.OTHER
        name = where = ""
        for i, (frame, line) in enumerate(stack):
            code = frame.f_code
            if str(frame.f_globals.get("__name__")).startswith("torch.utils.data."):
                return Sample(Activity.LOADING, "", where)
            if torch_private.prepares_a_call(frame):
                forwards = (x.f_code for x, _ in stack[i:] if x.f_code.co_name == "forward")
                if forward := next(forwards, None):
                    return Sample(Activity.MODULE, _class_name(forward), where)
            if code in self._methods:  # The innermost counts: an outer one may hold the loop.
                activity, name = Activity.METHOD, self._methods[code]
            if is_user_file(code.co_filename):
                where = f"{code.co_filename}:{line}"
        return Sample(activity, name, where)


def _class_name(method: CodeType) -> str:
    """Return the name of the class that defines a method. A plain function gives its own name."""
    names = method.co_qualname.split(".")
    return names[-2] if len(names) > 1 else names[0]
