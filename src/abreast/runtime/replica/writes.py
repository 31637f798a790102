"""What one pass has written to the model's Python state, and how that is taken back."""

from collections.abc import Callable

from abreast.mirror.holders import Items, Pairs
from abreast.mirror.snapshot import Changes, Snapshot, is_atom
from abreast.mirror.writers import ALL_KEYS, Written, other_threads_run, restricted
from abreast.pool import Session, Worker, WorkerTable

LATEST_WRITES = WorkerTable[tuple[Written, int]]("latest writes")
"""Under the key 0: what a worker's latest pass has written, and how many ops that pass ran."""


class Writes:
    """The writes of one pass to the model. Making this takes back those that are certainly its own.

    While the script has other threads, a change may be theirs, and only values that hold tensors of
    the pass are certain. The rest stays in place, since who wrote it matters only in a rollback.

    Args:
        found: The snapshot's changes when the pass ended, whoever has made them.
        is_of_the_pass: Says whether a value holds a tensor of the pass. None on a worker, where no
            other thread writes to the model.
    """

    def __init__(
        self, snapshot: Snapshot, found: Changes, is_of_the_pass: Callable[[object], bool] | None
    ) -> None:
        self._snapshot = snapshot
        self._found = {i: x for i, x in found.items() if not snapshot.only_observes(i, x)}
        edited = {i: snapshot.edits(i, contents) for i, contents in self._found.items()}
        self.places = self._as_places(edited)
        """Where the model has changed during the pass, whoever wrote there."""
        self.certain: Changes = {}
        """The changes that are certainly the pass's own, and have been taken back."""
        self._in_doubt = False
        """Whether other changes are still in place, because a thread may have made them."""
        if not self._found:
            return
        if is_of_the_pass is not None and other_threads_run():
            self._in_doubt = True
            edited = {
                index: [key for key in keys if is_of_the_pass(self._found[index].get(key))]
                for index, keys in edited.items()
            }
            edited = {index: keys for index, keys in edited.items() if keys}
        snapshot.writers.note_own(self._as_places(edited))
        for index, contents in self.changes().items():
            if index not in edited:
                continue
            self.certain[index] = contents
            if self._in_doubt and snapshot.holders[index].named:
                own = restricted(snapshot.contents[index], contents, edited[index])
                self.certain[index] = own or contents
        snapshot.revert(self.certain)

    def _as_places(self, edited: Written) -> Written:
        """Keep the keys of holders that have names. Any other, such as a list, is one place."""
        holders = self._snapshot.holders
        return {i: keys if holders[i].named else [ALL_KEYS] for i, keys in edited.items()}

    def changes(self) -> Changes:
        """Return all that the pass has written, as far as is known now."""
        snapshot = self._snapshot
        return snapshot.writers.of_the_call(snapshot.holders, snapshot.contents, self._found)

    def undo(self) -> None:
        """Take back the changes that were in doubt too, for a pass that does not count."""
        if self._in_doubt:
            self._in_doubt = False
            self._snapshot.revert(self.changes())

    def redo(self) -> None:
        """Put back what was taken back when this object was made.

        A list is written whole. But during a backward it had a replica's parts in place of the
        outputs that the forward has stored there, so those items are taken as they are now.
        """
        snapshot, changes = self._snapshot, dict(self.certain)
        for index, contents in changes.items():
            if isinstance(holder := snapshot.holders[index], Items | Pairs):
                pairs = zip(snapshot.contents[index].values(), holder.read().values(), strict=False)
                now = {id(then): item for then, item in pairs if not is_atom(then)}
                changes[index] = {i: now.get(id(item), item) for i, item in contents.items()}
        snapshot.apply(changes)

    def ask_workers(self, session: Session, ops_run: int) -> None:
        """Find out who made the changes that are in doubt. Home calls this after the vote.

        A worker has no other threads, so what it has written is the pass's. What it has not written
        is a thread's, but only if that worker has run at least as many ops as home.
        """
        writers = self._snapshot.writers
        if not self._in_doubt or not session.all_have_replied or writers.are_known(self.places):
            return
        session.send(dict.fromkeys(session.team[1:], _report))
        reports = [report for report in session.values().values() if report is not None]
        for places, _ in reports:
            writers.note_own(places)
            # Keys such as the ids of hooks differ between processes, so if a worker has used other
            # keys in a holder, all of home's writes to that holder count as the pass's.
            shared = places.keys() & self.places.keys()
            unlike = [index for index in shared if {*places[index]} - {*self.places[index]}]
            writers.note_own({index: self.places[index] for index in unlike})
        if any(count >= ops_run for _, count in reports):
            writers.note_others(self.places)


def _report(worker: Worker) -> tuple[Written, int] | None:
    if (latest := LATEST_WRITES.on(worker).get(0)) is None:
        return None
    # A key such as a module means nothing on home, so it is reported as one that home lacks.
    places = {i: [x if is_atom(x) else ... for x in keys] for i, keys in latest[0].items()}
    return places, latest[1]
