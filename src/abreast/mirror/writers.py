"""Tells what a call has written from what other threads have written meanwhile.

A snapshot shows that a dict has changed, but not who changed it. A rollback must not undo the
counts of a loading thread, say. The workers are the witnesses: they run the same code with no other
thread, so what has changed on home alone is not the call's.
"""

import threading
from collections.abc import Collection, Container, Hashable, Mapping, Sequence

from abreast.mirror.holders import Contents, Holder, Namespace

Written = Mapping[int, Collection[Hashable]]
"""By the index of a holder: the keys that were written to. A list or a set has only `ALL_KEYS`."""

ALL_KEYS = None


def other_threads_run() -> bool:
    """Whether the script has any thread besides this one. Our own threads do not count."""
    this = threading.current_thread()
    others = (each for each in threading.enumerate() if each is not this)
    return any(not each.name.startswith("abreast-") for each in others)


class Writers:
    """What is known about who writes to the holders of one model."""

    def __init__(self) -> None:
        self._by_calls: dict[int, set[Hashable]] = {}
        self._by_others: dict[int, set[Hashable]] = {}
        self._spared: set[int] = set()

    def are_known(self, written: Written) -> bool:
        """Whether it is known for each of these places who writes to it."""
        return not any(
            {*keys}.difference(self._by_calls.get(index, ()), self._by_others.get(index, ()))
            for index, keys in written.items()
        )

    def note_own(self, written: Written) -> None:
        """Note that the model's calls write to these places."""
        for index, keys in written.items():
            self._by_calls.setdefault(index, set()).update(keys)

    def note_others(self, written: Written) -> None:
        """Note that other threads write to these places, except to those that calls write to."""
        for index, keys in written.items():
            if others := {*keys}.difference(self._by_calls.get(index, ())):
                self._by_others.setdefault(index, set()).update(others)

    def spare(self, index: int) -> None:
        """Never undo a change to this holder."""
        self._spared.add(index)

    def of_the_call(
        self,
        holders: Sequence[Holder],
        before: Sequence[Contents],
        changes: Mapping[int, Contents],
        *,
        confirmed: bool = False,
    ) -> dict[int, Contents]:
        """Select the changes that the call may have made itself.

        Args:
            confirmed: Keep only the changes to places that calls are known to write to.
        """
        own = {}
        for index in changes.keys() - self._spared:
            holder, then, now = holders[index], before[index], changes[index]
            if isinstance(holder, Namespace) and holder.is_torch_or_stdlib:
                # Torch wraps some of its own functions when a part of it is first used.
                found = restricted(then, now, {k for k in then | now if not callable(now.get(k))})
            elif not (confirmed or index in self._by_others):
                found = now
            elif holder.named:
                found = restricted(then, now, self._by_calls.get(index, ()))
            else:
                found = now if index in self._by_calls else None
            if found is not None:
                own[index] = found
        return dict(sorted(own.items()))


def restricted(before: Contents, after: Contents, keys: Container[Hashable]) -> Contents | None:
    """Return a holder's contents with only these keys changed, or None if no change is left."""
    absent = object()
    edited = (key for key in before | after if key in keys)
    if all(before.get(key, absent) is after.get(key, absent) for key in edited):
        return None
    kept = {key: old for key, old in before.items() if key in after or key not in keys}
    return kept | {key: new for key, new in after.items() if key in keys}
