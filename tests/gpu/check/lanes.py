"""Runs cases side by side, as far as the cores and the cards' memory allow."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeVar

from tests.gpu.check.cases import Case


class Job(Protocol):
    def has_ended(self) -> bool: ...


J = TypeVar("J", bound=Job)


def side_by_side(
    cases: Sequence[Case], start: Callable[[Case], J], lanes: int, gigabytes: float
) -> Iterator[J]:
    """Start each case as soon as it fits, and yield the jobs as they end.

    A case that has to be alone, or needs more memory than there is, waits until nothing else runs.
    """
    waiting, running = [*cases], list[tuple[Case, J]]()

    def fits(case: Case) -> bool:
        together = [case, *(each for each, _ in running)]
        has_room = len(together) <= lanes and sum(each.gigabytes for each in together) <= gigabytes
        return not running or (has_room and not any(each.alone for each in together))

    while waiting or running:
        if case := next(filter(fits, waiting), None):
            waiting.remove(case)
            running.append((case, start(case)))
        elif ended := next((pair for pair in running if pair[1].has_ended()), None):
            running.remove(ended)
            yield ended[1]
        else:
            time.sleep(0.05)
