"""Finds out where a thread spends its time outside split calls, by looking at its stack."""

import enum
import sys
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

INTERVAL_SECONDS, MOST_WEIGHT = 0.002, 4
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
    """Samples the thread that has made it, from a thread of its own, for some seconds at most.

    Args:
        methods: The names of the parallelized models' methods, by their code.
    """

    def __init__(self, seconds: float, methods: Mapping[CodeType, str]) -> None:
        self.samples: Counter[Sample | None] = Counter()
        """None counts the samples that were taken inside a parallelized model's call."""
        self._sampled, self._methods = threading.get_ident(), methods
        self._deadline, self._done = time.monotonic() + seconds, threading.Event()
        self._thread = threading.Thread(target=self._run, name="abreast-sampler", daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    @property
    def count(self) -> int:
        return sum([*self.samples.values()])

    def stop(self) -> None:
        self._done.set()
        self._thread.join()

    def _run(self) -> None:
        last = time.monotonic()
        while not self._done.wait(INTERVAL_SECONDS) and (now := time.monotonic()) < self._deadline:
            # Python code holds the interpreter's lock for longer than an interval, and a kernel
            # does not. So a sample counts for the time since the last one, within a limit.
            weight, last = min(round((now - last) / INTERVAL_SECONDS), MOST_WEIGHT), now
            self.samples[self._sample(sys._current_frames().get(self._sampled))] += weight

    def _sample(self, innermost: FrameType | None) -> Sample | None:
        if innermost is None or in_split_call():
            return None
        stack = [*traceback.walk_stack(innermost)][::-1]
        if any(frame.f_code.co_filename.startswith(_RUNS_A_CALL) for frame, _ in stack):
            return None
        activity, name, where = Activity.OTHER, "", ""
        for at, (frame, line) in enumerate(stack):
            code = frame.f_code
            if str(frame.f_globals.get("__name__")).startswith("torch.utils.data."):
                return Sample(Activity.LOADING, "", where)
            if torch_private.prepares_a_call(frame):
                forwards = (x.f_code for x, _ in stack[at:] if x.f_code.co_name == "forward")
                if forward := next(forwards, None):
                    return Sample(Activity.MODULE, forward.co_qualname.split(".")[-2:][0], where)
            if code in self._methods:  # The innermost counts: an outer one may hold the loop.
                activity, name = Activity.METHOD, self._methods[code]
            if is_user_file(code.co_filename):
                where = f"{code.co_filename}:{line}"
        return Sample(activity, name, where)
