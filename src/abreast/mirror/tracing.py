"""Records which Python functions a pass runs, and whether they print.

Source alone does not show which functions a forward reaches: they may come from a registry, a
decorator or an operator. Tracing makes Python about half again as slow, so only some passes are
traced: those that prove regions, and those that may take a new path.
"""

import contextlib
import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple, Protocol, TextIO

from abreast.errors import PACKAGE
from abreast.gc_pause import gc_paused
from abreast.mirror.origins import Scope

_IMPORT = "<frozen importlib._bootstrap>"
_LOAD_MODULE = sys.modules["_frozen_importlib"]._load_unlocked.__code__
_LOGGING = os.path.dirname(logging.__file__) + os.sep
_ABREAST_INTERNALS = tuple(PACKAGE + part for part in ("transport", "pool", "tree.py"))
_NOT_RECORDED = (_IMPORT, _LOGGING, warnings.__file__, *_ABREAST_INTERNALS)
"""Nothing is recorded inside a call of these files, such as a module's body or a log handler."""


class Code(NamedTuple):
    """A function as a frame shows it. The function object itself is not known."""

    code: CodeType
    scope: Scope


@dataclass
class Trace:
    """What has happened within some call."""

    ran: dict[int, Code] = field(default_factory=dict)
    """By the id of the code object."""
    has_output: bool = False
    """Whether the call has printed, logged or warned."""


class Listener(Protocol):
    """Is told of new code while a pass is still running."""

    def before_call(self, code: Code) -> None:
        """Take note of a function that is about to run for the first time in this pass."""

    def importing(self) -> AbstractContextManager[object]:
        """Return a context that surrounds an import which loads a module."""


class Tracer:
    """Traces the thread that runs one pass. A debugger's own trace function keeps working."""

    def __init__(self, listener: Listener | None = None) -> None:
        self._listener = listener
        self._trace = Trace()
        self._announced: set[int] = set()
        """The ids of the code objects that the listener has been told of."""
        self._skipped: contextlib.ExitStack | None = None
        """An open stack while the thread is inside a call that is not recorded, and else None."""
        self._is_importing = False
        self._previous: Any = None
        """The trace function that was in place before, such as a debugger's."""
        self._thread = 0
        self._hook = self._on_call  # One object, so that `sys.gettrace` can be compared with it.

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Trace this thread, and note its output, for the length of a block."""
        self._previous = sys.gettrace()
        self._thread = threading.get_ident()
        with (
            contextlib.redirect_stdout(_Stream(sys.stdout, self)),
            contextlib.redirect_stderr(_Stream(sys.stderr, self)),
            self._noting_warnings(),
            # A collection runs finalizers and callbacks that have nothing to do with the model.
            gc_paused(),
        ):
            sys.settrace(self._hook)
            try:
                yield
            finally:
                if sys.gettrace() in (self._hook, None):  # Python drops one that has raised.
                    sys.settrace(self._previous)

    @property
    def is_tracing(self) -> bool:
        """Whether the tracer is active. A `breakpoint()` in the model takes its place."""
        return sys.gettrace() is self._hook

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stop tracing for the length of a block."""
        if not self.is_tracing:
            yield
            return
        sys.settrace(self._previous)
        try:
            yield
        finally:
            if sys.gettrace() is self._previous:
                sys.settrace(self._hook)

    @contextlib.contextmanager
    def collecting(self) -> Iterator[Trace]:
        """Yield the trace of what runs inside this block. Blocks may nest."""
        outer = self._trace
        self._trace = inner = Trace()
        try:
            yield inner
        finally:
            outer.ran.update(inner.ran)
            outer.has_output |= inner.has_output
            self._trace = outer

    def note_output(self) -> None:
        """Record that the traced thread has printed or warned. Other threads do not count."""
        if threading.get_ident() == self._thread:
            self._trace.has_output = True

    @contextlib.contextmanager
    def _noting_warnings(self) -> Iterator[None]:
        usual = warnings.warn

        def warn(
            message: Warning | str,
            category: type[Warning] | None = None,
            stacklevel: int = 1,
            source: object = None,
            **options: Any,
        ) -> None:
            self.note_output()
            usual(message, category, max(stacklevel, 1) + 1, source, **options)

        warnings.warn = warn
        try:
            yield
        finally:
            warnings.warn = usual

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        """Record a call. This is the function that `sys.settrace` is given."""
        code = frame.f_code
        if self._skipped is not None:
            if code is _LOAD_MODULE and self._listener and not self._is_importing:
                self._is_importing = True
                self._skipped.enter_context(self._listener.importing())
        elif id(code) not in self._trace.ran:
            if code.co_filename.startswith(_NOT_RECORDED):
                return self._skip(frame)
            self._trace.ran[id(code)] = found = Code(code, frame.f_globals)
            if self._listener and id(code) not in self._announced:
                self._announced.add(id(code))
                self._listener.before_call(found)
        if self._previous is None:
            return None
        on_line = self._previous(frame, event, argument)
        sys.settrace(self._hook)  # Coverage's tracer puts itself back when it is called.
        return on_line

    def _skip(self, frame: FrameType) -> Callable[..., object]:
        """Stop recording until this frame returns. Returns the frame's own trace function."""
        self._skipped = stack = contextlib.ExitStack()
        if frame.f_code.co_filename.startswith(_LOGGING):
            self._trace.has_output = True

        def until_it_returns(frame: FrameType, event: str, argument: object) -> object:
            if event == "return":
                self._skipped = None
                self._is_importing = False
                stack.close()
            return until_it_returns

        frame.f_trace_lines = False
        return until_it_returns


class _Stream:
    """Takes the place of `sys.stdout` or `sys.stderr`, and tells a tracer of each write."""

    def __init__(self, stream: TextIO, tracer: Tracer) -> None:
        self._stream = stream
        self._tracer = tracer

    def write(self, text: str) -> int:
        self._tracer.note_output()
        with self._tracer.paused():  # In a notebook, a write runs much of Jupyter.
            return self._stream.write(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        with self._tracer.paused():
            self._stream.flush()

    def __getattr__(self, name: str) -> object:
        if name in ("buffer", "fileno"):  # Writes through these would not be seen.
            self._tracer.note_output()
        return getattr(self._stream, name)
