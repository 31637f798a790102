"""What abreast raises and warns with, and where in the user's code it points."""

import inspect
import itertools
import os
import sys
import sysconfig
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable
from functools import lru_cache
from types import FrameType
from typing import TypeVar

import torch

from abreast.stacks import innermost_frames

T = TypeVar("T")

PACKAGE = os.path.dirname(__file__) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")


class NotSplittable(RuntimeError):
    """Raised under `strict=True` when a call has to run on one device."""


class DeviceFault(RuntimeError):
    """A kernel has failed on a worker's GPU."""


class AbreastWarning(UserWarning):
    """The numbers are right, but something runs on fewer devices than were asked for."""


@lru_cache(maxsize=4096)
def is_user_file(path: str) -> bool:
    """Whether code is the user's own, rather than Python's, ours or an installed package's."""
    installed = "site-packages" in path or "dist-packages" in path
    return not installed and not path.startswith((PACKAGE, *_STANDARD_LIBRARY))


def _is_users_frame(frame: FrameType) -> bool:
    """Whether a frame runs code that the user has written, or else the program that they run."""
    path = frame.f_code.co_filename
    if frame.f_globals.get("__name__") == "__main__":  # Also `python -c`, and `python -m package`.
        return not path.startswith((PACKAGE, *_STANDARD_LIBRARY))
    # A name such as `<string>` is that of code which a library has generated.
    return is_user_file(path) and not path.startswith("<")


def _users_frame() -> FrameType:
    """Find the innermost frame of the user's own code.

    A library's thread has none, such as the one that runs a backward on a GPU. The main thread's is
    then taken, since it is usually waiting for that work.
    """
    main = innermost_frames().get(threading.main_thread().ident or 0)
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    in_main = (frame for frame, _ in traceback.walk_stack(main or frames[0]))
    return next(filter(_is_users_frame, itertools.chain(frames, in_main)), frames[-1])


def script_line() -> str:
    """Return the file and line of the user's code that is running, inside or outside a model."""
    frame = _users_frame()
    return f"{frame.f_code.co_filename.removeprefix(_working_directory())}:{frame.f_lineno}"


def _working_directory() -> str:
    try:
        return os.getcwd() + os.sep
    except OSError:  # It has been deleted.
        return ""


def warn(message: str) -> None:
    """Warn at the innermost line of the user's own code."""
    frame = _users_frame()
    warnings.warn_explicit(
        f"abreast: {message}",
        AbreastWarning,
        frame.f_code.co_filename,
        frame.f_lineno,
        frame.f_globals.get("__name__", "<string>"),
        frame.f_globals.setdefault("__warningregistry__", {}),
    )


def user_line(frames: Iterable[tuple[FrameType, int]] | None = None) -> str | None:
    """Find the file and line of the innermost model code: the user's if possible, never torch's.

    `frames` runs from the inside out, and is this thread's stack by default. The search ends where
    the split call begins, since the script's line that called the model explains nothing.
    """
    fallback = None
    for frame, line in frames or traceback.walk_stack(sys._getframe(1)):
        path = frame.f_code.co_filename
        if frame.f_code is enter_model.__code__:
            break
        if is_user_file(path) and path != "<dynamic-code>":  # A worker's copy has no file name.
            return f"{path}:{line}"
        if fallback is None and not path.startswith((PACKAGE, _TORCH, "<", *_STANDARD_LIBRARY)):
            fallback = f"{path}:{line}"
    return fallback


def enter_model(function: Callable[..., T], /, *args: object, **kwargs: object) -> T:
    """Call the model's code from a replica. This frame tells `user_line` where to stop."""
    return function(*args, **kwargs)


def definition(function: Callable[..., object]) -> str | None:
    """Return the file and line where a function, a method or a callable object is defined."""
    for candidate in (function, getattr(function, "func", None), type(function).__call__):
        if code := getattr(inspect.unwrap(candidate) if candidate else None, "__code__", None):
            return f"{code.co_filename}:{code.co_firstlineno}"
    return None
