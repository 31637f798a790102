"""What the user is told when a call cannot simply be repeated."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import torch

from abreast.errors import DeviceFault, is_user_file
from abreast.pool.session import WorkerLost

_TORCH = os.path.dirname(torch.__file__) + os.sep


class Fault:
    """A `DeviceFault` that is due. It is raised once, by whichever way reaches the user first."""

    def __init__(self, message: str, *, urgent: bool = False) -> None:
        self._message, self._shown = message, False
        self._usual_hook: Callable[[Any], object] | None = None
        self.urgent = urgent
        """Whether it should not wait for the next call."""

    @classmethod
    def of(cls, loss: WorkerLost, device: str, *, spoilt: bool) -> "Fault | None":
        """None for a loss that a restart makes good."""
        if loss.failed_kernel:
            message = (
                f"abreast: a kernel failed on {device}, and its worker {loss.cause}. The likely "
                "cause is a label, token id or other index that is out of range in this batch or "
                "the one before. To find the line, run it on the CPU, or on one GPU with "
                "CUDA_LAUNCH_BLOCKING=1."
            )
            if spoilt:
                message += (
                    " That call's results are not valid. If the optimizer has used them, the last "
                    "step may be spoilt: resume from a checkpoint."
                )
            return cls(message, urgent=spoilt)
        if spoilt:
            return cls(
                f"abreast: the worker on {device} {loss.cause} while NCCL was still moving the "
                "results of a call that had returned. The last step may be spoilt: resume from a "
                "checkpoint."
            )
        return None

    def raise_once(self) -> None:
        if self._usual_hook:
            _raiser(None)()
            sys.unraisablehook, self._usual_hook = self._usual_hook, None
        if not self._shown:
            self._shown = True
            raise DeviceFault(self._message) from None

    def throw(self) -> None:
        """From another thread: raise it in the script, as Python raises `KeyboardInterrupt`.

        A script that waits in `loss.item()` is about to read garbage, and may never make another
        call. Libraries are spared: an idle notebook, for one, would lose its event loop.
        """
        frame: FrameType | None = sys._current_frames().get(threading.main_thread().ident or 0)
        while frame is not None and frame.f_code.co_filename.startswith(_TORCH):
            frame = frame.f_back
        if frame is None or not is_user_file(frame.f_code.co_filename):
            return

        def initialize(error: DeviceFault) -> None:
            self._shown = True
            DeviceFault.__init__(error, self._message)

        # Python takes only a class here, and calls it without arguments.
        namespace = {"__init__": initialize, "__module__": DeviceFault.__module__}
        kind = type(DeviceFault.__name__, (DeviceFault,), namespace)

        class RaiseAgain:
            __del__ = staticmethod(_raiser(kind))

        def after_a_finalizer(swallowed: Any) -> RaiseAgain | None:
            """In `model(x).item()` the loss's finalizers run first, and swallow exceptions.

            Raising again from here would land in this hook. So dropping its result does that.
            """
            if swallowed.exc_type is not kind:
                usual_hook(swallowed)
                return None
            self._shown = False
            return RaiseAgain()

        usual_hook = self._usual_hook = sys.unraisablehook
        sys.unraisablehook = after_a_finalizer
        _raiser(kind)()


def _raiser(kind: type | None) -> Callable[[], None]:
    """Has the main thread raise, and runs no Python code itself. None withdraws an exception."""
    thread = ctypes.c_ulong(threading.main_thread().ident or 0)
    exception = kind and ctypes.py_object(kind)
    return partial(ctypes.pythonapi.PyThreadState_SetAsyncExc, thread, exception)
