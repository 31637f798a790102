"""What one pass has written to the model's Python state, and how that is taken back."""

from collections.abc import Callable

from abreast.mirror.snapshot import Changes, Snapshot
from abreast.mirror.writers import WHOLE, Written, other_threads_run, restricted
from abreast.pool import Session, Worker, WorkerTable

LATEST_WRITES = WorkerTable[tuple[Written, int]]("latest writes")
"""Its only entry is what a worker's latest pass has written, and how many ops that pass ran."""


class Writes:
    """Is made right after a pass, and takes back what is certainly the pass's own.

    While the script has other threads, that is only what holds tensors of the pass. The rest stays
    in place, where nothing depends on who wrote it unless the call is rolled back.

    Args:
        is_of_the_pass: Whether a value holds such a tensor. None on a worker, which has no threads.
    """

    def __init__(self, snapshot: Snapshot, is_of_the_pass: Callable[[object], bool] | None) -> None:
        self._snapshot = snapshot
        found = snapshot.changes()
        self._found = {at: x for at, x in found.items() if not snapshot.only_observes(at, x)}
        edited = {at: snapshot.edits(at, contents) for at, contents in self._found.items()}
        self.places = self._as_places(edited)
        self.certain: Changes = {}
        """The changes that have been taken back."""
        self._in_doubt = False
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
            if index in edited:
                is_partly = self._in_doubt and snapshot.holders[index].named
                own = (
                    restricted(snapshot.contents[index], contents, edited[index])
                    if is_partly
                    else contents
                )
                self.certain[index] = own or contents
        snapshot.revert(self.certain)

    def _as_places(self, edited: Written) -> Written:
        holders = self._snapshot.holders
        return {at: keys if holders[at].named else [WHOLE] for at, keys in edited.items()}

    def changes(self) -> Changes:
        """All that the pass has written, as far as is known now."""
        snapshot = self._snapshot
        return snapshot.writers.of_the_call(snapshot.holders, snapshot.contents, self._found)

    def undo(self) -> None:
        """Take back the rest, for a pass that does not count."""
        if self._in_doubt:
            self._in_doubt = False
            self._snapshot.revert(self.changes())

    def redo(self) -> None:
        self._snapshot.apply(self.certain)

    def ask_workers(self, session: Session, ops_run: int) -> None:
        """On home, after the vote: find out who has written what is in doubt.

        Only a worker that has got as far as home can show that something is not the pass's.
        """
        writers = self._snapshot.writers
        if not self._in_doubt or not session.all_have_voted or writers.are_known(self.places):
            return
        session.send(dict.fromkeys(session.team[1:], _report))
        reports = [report for report in session.values().values() if report is not None]
        for places, _ in reports:
            writers.note_own(places)
            # Keys such as the ids of hooks differ between processes, and so show nothing.
            shared = places.keys() & self.places.keys()
            unlike = [index for index in shared if {*places[index]} - {*self.places[index]}]
            writers.note_own({index: self.places[index] for index in unlike})
        if any(count >= ops_run for _, count in reports):
            writers.note_others(self.places)


def _report(worker: Worker) -> tuple[Written, int] | None:
    return LATEST_WRITES.on(worker).get(0)
