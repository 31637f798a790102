"""Replicas as threads of the test's own process, so that a rule is tested in microseconds."""

import threading

import torch

from abreast.sharding import ops
from abreast.sharding.settings import Lessons, ViewSettings
from abreast.sharding.view import View

__all__ = ["ThreadCommunicator", "on_replicas", "ops"]


class ThreadCommunicator:
    def __init__(self, rank, barrier, board):
        self.rank, self.size, self._barrier, self._board = rank, len(board), barrier, board

    def meet(self, tag, note):
        self._board[self.rank] = tag, note
        self._barrier.wait(20)
        tags, notes = zip(*self._board, strict=True)
        self._barrier.wait(20)
        assert all(each == tag for each in tags), f"the replicas went different ways: {tags}"
        return list(notes)

    def all_gather(self, tag, tensor):
        return torch.stack(self.meet((tag, tensor.shape, tensor.dtype), tensor.detach().clone()))

    def all_to_all(self, tag, outgoing, incoming):
        return [sent[self.rank] for sent in self.meet(tag, [x.clone() for x in outgoing])]


def on_replicas(function, rows, **settings):
    """Each replica's result of `function(view)`. The function enters the view itself."""
    barrier, board = threading.Barrier(len(rows)), [None] * len(rows)
    results, errors, cpu = [None] * len(rows), [], torch.device("cpu")

    def run(rank):
        comm = ThreadCommunicator(rank, barrier, board)
        try:
            results[rank] = function(
                View(ViewSettings(rows, Lessons(), cpu, **settings), comm, cpu)
            )
            comm.meet("end", None)
        except BaseException as error:
            errors.append(error)
            barrier.abort()

    threads = [threading.Thread(target=run, args=(rank,)) for rank in range(1, len(rows))]
    for thread in threads:
        thread.start()
    run(0)
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return results
