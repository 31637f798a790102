"""Asking CUDA about an event can block, and whoever frees a stuck GPU must not block with it."""

import threading
from types import SimpleNamespace

import torch

from abreast.pool.commits import Commits


def test_a_query_that_blocks_counts_as_pending(monkeypatch):
    driver_is_free = threading.Event()
    stream = SimpleNamespace(record_event=lambda: SimpleNamespace(query=driver_is_free.wait))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    commits = Commits(torch.device("cuda", 0))
    commits.add()
    assert commits.may_be_pending()
    driver_is_free.set()
    assert not all(commits.may_be_pending() for _ in range(100))
