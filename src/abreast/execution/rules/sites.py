"""Names the place in the source that a torch call comes from, alike in every process.

cloudpickle rewrites file names, and a frame's instruction offset moves as the interpreter warms up.
The module's name, the function's name and the position in the source are stable.
"""

import enum
import itertools
import os
import zlib
from types import CodeType, FrameType
from typing import NamedTuple

import torch

from abreast.errors import PACKAGE, is_user_file

_TORCH = os.path.dirname(torch.__file__) + os.sep
_PLUMBING = tuple(
    _TORCH + name
    for name in (
        *("overrides.py", "_tensor.py", "functional.py", "_jit_internal.py", "_ops.py"),
        *("nn/functional.py", "nn/modules/module.py", "utils/_device.py", "_compile.py", "_dynamo"),
    )
)


class Role(enum.IntEnum):
    MODEL = 0
    PLUMBING = 1
    """It only passes the call on."""
    FUNCTION = 2
    """`autograd.Function.apply`: what runs below it has a backward written by hand."""
    CHECKPOINT = 3
    """What runs below it runs again in backward, from another stack."""
    ENTRY = 4


class Position(NamedTuple):
    role: Role
    number: int
    code: CodeType  # Kept alive, so that its id is not given to another.


_known: dict[tuple[int, int], Position] = {}


def enter_model(function, /, *args, **kwargs):  # type: ignore[no-untyped-def]
    """Call paths start below this frame."""
    return function(*args, **kwargs)


def _position(frame: FrameType) -> Position:
    code, path = frame.f_code, frame.f_code.co_filename
    role = Role.MODEL
    if code is enter_model.__code__:
        role = Role.ENTRY
    elif path.startswith((PACKAGE, *_PLUMBING)) and not path.startswith(PACKAGE + "cli"):
        role = Role.PLUMBING
    elif path == _TORCH + "utils/checkpoint.py":
        role = Role.CHECKPOINT
    elif path == _TORCH + "autograd/function.py":
        role = Role.FUNCTION
    span = next(itertools.islice(code.co_positions(), frame.f_lasti // 2, None), None)
    text = f"{frame.f_globals.get('__name__')} {code.co_qualname} {span}".encode()
    if role is Role.CHECKPOINT:  # `checkpoint(F.dropout, x)` calls it again from another line.
        text = b"checkpoint"
    if len(_known) > 100_000:
        _known.clear()
    number = zlib.crc32(text) << 24 ^ zlib.adler32(text)
    position = _known[id(code), frame.f_lasti] = Position(role, number, code)
    return position


def position(frame: FrameType) -> Position:
    return _known.get((id(frame.f_code), frame.f_lasti)) or _position(frame)


def caller(frame: FrameType) -> tuple[FrameType, int]:
    """The innermost frame that is not plumbing, and the number of its position."""
    while (found := position(frame)).role is Role.PLUMBING and frame.f_back:
        frame = frame.f_back
    return frame, found.number


def path_of(frame: FrameType | None, site: int) -> int:
    """A number for the chain of calls that led to a site: one helper serves many callers."""
    numbers = [site]
    while frame is not None and (found := position(frame)).role < Role.CHECKPOINT:
        if found.role is Role.MODEL:
            numbers.append(found.number)
        frame = frame.f_back
    return hash(tuple(numbers))


def stack(frame: FrameType | None) -> list[tuple[FrameType, Role]]:
    frames: list[tuple[FrameType, Role]] = []
    while frame is not None and (role := position(frame).role) is not Role.ENTRY:
        if role is not Role.PLUMBING:
            frames.append((frame, role))
        frame = frame.f_back
    return frames


def where(frames: list[tuple[FrameType, Role]]) -> str | None:
    """File and line: in the user's own code if it is on the stack, or else outside torch."""

    def rank(frame: FrameType) -> tuple[bool, bool]:
        path = frame.f_code.co_filename
        return not is_user_file(path), path.startswith(_TORCH)

    # A worker's copy of a function has lost the name of its file.
    named = (frame for frame, _ in frames if frame.f_code.co_filename != "<dynamic-code>")
    best = min(named, key=rank, default=None)
    return best and f"{best.f_code.co_filename}:{best.f_lineno}"
