"""What abreast raises and warns with, and where in the user's code it points."""

import os
import sys
import sysconfig
import warnings
from functools import lru_cache

PACKAGE = os.path.dirname(__file__) + os.sep
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")


class NotSplittable(RuntimeError):
    """Under `strict=True`: a call would give other numbers if its batch were split."""


class DeviceFault(RuntimeError):
    """A kernel has failed on a worker's GPU, or a step may have used results that never arrived."""


class AbreastWarning(UserWarning):
    """The numbers are right, but something runs on fewer devices than were asked for."""


@lru_cache(maxsize=4096)
def is_user_file(path: str) -> bool:
    """Whether code is the user's own, rather than Python's, ours or an installed package's."""
    installed = "site-packages" in path or "dist-packages" in path
    return not installed and not path.startswith((PACKAGE, *_STANDARD_LIBRARY))


def warn(message: str) -> None:
    """Warn at the innermost line of the user's own code."""
    frame, level = sys._getframe(1), 2
    while frame.f_back is not None and not is_user_file(frame.f_code.co_filename):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"abreast: {message}", AbreastWarning, stacklevel=level)
