"""Says what a failed audit has found, in the user's terms."""

import dis
import math
import sys
import sysconfig
from collections.abc import Callable
from types import FrameType

import torch
from torch import Tensor

from abreast.checks import comparison
from abreast.checks.comparison import Mismatch, Run
from abreast.errors import PACKAGE
from abreast.runtime.controller.call import SplitCall

_LIBRARIES = (PACKAGE, "<frozen", *map(sysconfig.get_path, ("stdlib", "purelib")), *torch.__path__)


def describe(call: SplitCall, mismatch: Mismatch, expected: Run, found: Run) -> str:
    """Put a mismatch into words.

    For example: "output 0 is off by 0.5 of its norm, where rounding explains 0.0002".
    """
    field, key, distance, allowed = mismatch
    if not isinstance(key, int):
        return "it returns or stores another number of values"
    if field == "results" and key < 0:
        return f"it gives {found.outline[-1 - key]!r} in place of {expected.outline[-1 - key]!r}"
    if field == "results":
        one, other = expected.results[key], found.results[key]
        name = f"output {key}" if key < expected.returned else "a tensor that it stores"
    elif field == "buffers":
        name, one, other = _worst_buffer(call, key, expected, found)
        # The mismatch was measured on the whole bucket, so scale its allowance to this buffer.
        allowed *= comparison.norm(one) / (comparison.norm(expected.buffers[key]) or 1)
        distance = comparison.apart(one, other, 0)[0]
    else:
        owner = _name(call, key) if key >= 0 else f"tensor argument {-1 - key}"
        name = f"the gradient of {owner}"
        if key not in expected.gradients or key not in found.gradients:
            return f"{name} is missing from one of the runs"
        one, other = expected.gradients[key], found.gradients[key]
    return f"{name} {_describe_distance(one, other, distance, allowed)}"


def _describe_distance(one: Tensor, other: Tensor, distance: float, allowed: float) -> str:
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return f"is {other.dtype} {[*other.shape]} in place of {one.dtype} {[*one.shape]}"
    if not (one.is_floating_point() or one.is_complex()):
        return f"differs in {distance:.1%} of its elements"
    if distance == math.inf:
        return "has infinities or NaNs in other places"
    if not (norm := comparison.norm(one)):
        return f"has a norm of {distance:.2g} in place of 0"
    found, explained = distance / norm, allowed / norm
    return f"is off by {found:.2g} of its norm, where rounding explains {explained:.1g}"


def _name(call: SplitCall, position: int) -> str:
    """Return the name of the weight at a position in the snapshot, or else its shape."""
    module = call.context.module
    tensor = call.weights.originals[position]
    named = (*module.named_parameters(), *module.named_buffers())
    names = (f"`{name}`" for name, each in named if each is tensor)
    return next(names, f"a tensor of shape {[*tensor.shape]}")


def _worst_buffer(
    call: SplitCall, bucket: int, expected: Run, found: Run
) -> tuple[str, Tensor, Tensor]:
    """Find the buffer that differs most in a bucket. Returns its name and its two values."""
    members = call.weights.layout.writable[bucket]
    sizes = [call.weights.originals[i].numel() for i in members]
    parts = [run.buffers[bucket].split(sizes) for run in (expected, found)]
    buffers = zip(members, *parts, strict=True)
    i, one, other = max(buffers, key=lambda each: comparison.apart(each[1], each[2], 0)[0])
    return _name(call, i), one, other


def loops_over_a_set(run: Callable[[], object]) -> bool:
    """Whether `run` calls a function of the user's that has a loop, and makes or names a set.

    A set's order can differ between processes, so such a loop is a likely cause of a mismatch.
    """
    if sys.getprofile() is not None:
        return False
    found = False

    def on_event(frame: FrameType, event: str, _: object) -> None:
        nonlocal found
        if event == "return" and not found and not frame.f_code.co_filename.startswith(_LIBRARIES):
            found = _has_a_loop_and_a_set(frame)

    sys.setprofile(on_event)
    try:
        run()
    finally:
        sys.setprofile(None)
    return found


def _has_a_loop_and_a_set(frame: FrameType) -> bool:
    """Whether a returning function iterates over anything, and makes a set or can reach one."""
    code = frame.f_code
    variables = [*frame.f_locals.values()]
    instructions = {each.opname for each in dis.get_instructions(code)}
    if "GET_ITER" not in instructions and not {"list", "tuple"} & {*code.co_names}:
        return False
    if "BUILD_SET" in instructions or {"set", "frozenset"} & {*code.co_names}:
        return True
    scopes = [frame.f_globals, *(getattr(each, "__dict__", {}) for each in variables)]
    named = [scope.get(name) for scope in scopes for name in code.co_names]
    return any(isinstance(x, set | frozenset) and len(x) > 1 for x in (*variables, *named))
