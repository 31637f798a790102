"""Finds code that may catch the error of an op.

Whether an op such as a Cholesky factorisation fails can depend on one row. In a region only that
row's replica would then run the handler, where one device runs it for the whole batch.
"""

import dis
import functools
import itertools
from collections.abc import Iterable
from types import CodeType, FrameType

from abreast.mirror.origins import Origin, origin_of_scope
from abreast.mirror.tracing import Code

_NOT_FROM_VALUES = {"AttributeError", "KeyError", "TypeError", "NameError", "StopIteration"}
_NOT_FROM_VALUES |= {"ImportError", "ModuleNotFoundError", "OSError", "FileNotFoundError"}
"""No op raises these for the values of its operands."""
_GENERATOR = 0x20


@functools.lru_cache(maxsize=4096)
def _has_handler(code: CodeType) -> bool:
    """Whether code has an `except` clause for an op's error, or uses `contextlib.suppress`."""
    if "suppress" in code.co_names:
        return True
    instructions = [*dis.get_instructions(code)] if code.co_exceptiontable else []
    for index, instruction in enumerate(instructions):
        if instruction.opname == "PUSH_EXC_INFO" and instructions[index + 1].opname == "POP_TOP":
            return True  # A bare `except`.
        if instruction.opname in ("CHECK_EXC_MATCH", "CHECK_EG_MATCH"):
            before = instructions[index - 1]
            count = before.argval if before.opname == "BUILD_TUPLE" else 0
            caught = instructions[index - 1 - count : index - 1] if count else [before]
            if any(each.argval not in _NOT_FROM_VALUES for each in caught):
                return True
    return False


@functools.lru_cache(maxsize=4096)
def _protected_ranges(code: CodeType) -> list[range]:
    """List the bytecode ranges that have a handler, if any handler could catch an op's error."""
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    return [range(each.start, each.end) for each in entries] if _has_handler(code) else []


def is_in_try(frame: FrameType) -> bool:
    """Whether this frame would catch an op's error that was raised at its current instruction."""
    return (
        any(frame.f_lasti in span for span in _protected_ranges(frame.f_code))
        and origin_of_scope(frame.f_globals) is not Origin.TORCH_OR_STDLIB
    )


def has_a_swallowing_context(ran: Iterable[Code]) -> bool:
    """Whether one of these functions is a context manager that may swallow an error."""
    for code, scope in ran:
        if code.co_name == "__exit__":
            swallows = _may_return_true(code)
        else:
            swallows = bool(code.co_flags & _GENERATOR) and _has_handler(code)
        if swallows and origin_of_scope(scope) is not Origin.TORCH_OR_STDLIB:
            return True
    return False


@functools.lru_cache(maxsize=256)
def _may_return_true(code: CodeType) -> bool:
    """Whether code may return a true value, by which an `__exit__` swallows an error."""
    instructions = [*dis.get_instructions(code)]
    for previous, instruction in itertools.pairwise(instructions):
        if instruction.opname == "RETURN_CONST" and instruction.argval:
            return True
        if instruction.opname == "RETURN_VALUE" and (
            previous.opname != "LOAD_CONST" or previous.argval
        ):
            return True
    return False
