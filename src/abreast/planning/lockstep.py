"""Two replicas in one process, on one model: they take turns, and hand over at each join."""

import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from abreast.execution.program import Void
from abreast.execution.state.settings import Generators, Modes
from abreast.execution.state.snapshot import Snapshot
from abreast.pool import Abandoned

T = TypeVar("T")


class Lockstep:
    """Stands in for a transport. The second replica has a thread, which only runs in its turn."""

    def __init__(self, snapshot: Snapshot, home: torch.device) -> None:
        self._snapshot, self._home = snapshot, home
        self._turns = threading.Semaphore(0), threading.Semaphore(0)
        self._offers: tuple[list[Any], list[Any]] = [], []
        self._over = [False, False]

    def all_gather(self, me: int, tag: Any, tensor: Tensor, note: Any) -> tuple[Tensor, list[Any]]:
        turn = len(self._offers[me])
        self._offers[me].append((tag, tensor.detach().clone(), note))
        while len(self._offers[1 - me]) <= turn:
            if self._over[1 - me]:
                raise Abandoned
            self._hand_over(me)
        tags, tensors, notes = zip(*(offers[turn] for offers in self._offers), strict=True)
        if tags[0] != tags[1]:
            raise Abandoned
        return torch.stack(tensors), list(notes)

    def _hand_over(self, me: int) -> None:
        mine, generators = self._snapshot.changes(), Generators.here(self._home)
        self._snapshot.revert(mine)
        self._turns[1 - me].release()
        self._turns[me].acquire()
        self._snapshot.apply(mine)
        generators.restore(self._home)

    def run(self, parts: Sequence[Callable[[], T]]) -> list[T]:
        results: list[Any] = [None, None]
        errors: list[BaseException] = []
        modes, generators = Modes.here(self._home), Generators.here(self._home)
        stream = torch.cuda.current_stream(self._home) if self._home.type == "cuda" else None

        def take_part(me: int) -> None:
            try:
                generators.restore(self._home)
                if stream and me:  # A new thread starts on GPU 0.
                    torch.cuda.set_device(self._home)
                with modes.entered(self._home, self._home), stream or nullcontext():
                    results[me] = parts[me]()
            except BaseException as error:
                errors.append(error)
            self._over[me] = True
            self._turns[1 - me].release()

        def second() -> None:
            self._turns[1].acquire()
            if not errors:
                take_part(1)

        thread = threading.Thread(target=second, name="abreast-rehearsal", daemon=True)
        thread.start()
        take_part(0)
        thread.join()
        if errors:
            real = (error for error in errors if not isinstance(error, Abandoned))
            raise next(real, Void("its shards reach different reductions"))
        return results
