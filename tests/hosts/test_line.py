"""The controller's and a relay's ends of a line, both in this process."""

import pickle
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from abreast.devices import assign_device
from abreast.pool.hosts.launcher import JobLauncher
from abreast.pool.hosts.line import ChannelData, Line, StartWorker, WorkerStatus
from abreast.pool.hosts.relay import _Relay
from abreast.pool.hosts.torchrun_job import RankInfo, StoreAddress, TorchrunJob
from abreast.pool.losses import Cause

CPU = torch.device("cpu")


@pytest.fixture
def job(monkeypatch):
    store = dist.HashStore()
    monkeypatch.setattr(StoreAddress, "connect", lambda _: store)
    return TorchrunJob(0, 2, StoreAddress("", 0, ""), store)


def soon(question):
    deadline = time.monotonic() + 10
    while not (answer := question()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return answer


def close_both(*closings):
    """Each end waits for the other's last message."""
    threads = [threading.Thread(target=close) for close in closings]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def test_a_relay_that_answers_before_the_start_has_returned_is_heard(job, monkeypatch):
    member = RankInfo.here(CPU), assign_device(CPU, CPU)
    job.address.connect().set("member 1", pickle.dumps(member))
    launcher = JobLauncher(job, CPU)

    def answer(message):
        if isinstance(message, StartWorker):
            relay.send(WorkerStatus(message.generation, Cause("exited with status 3"), False))

    def send_and_stall(line, message, send=Line.send):
        send(line, message)
        if isinstance(message, StartWorker):
            time.sleep(0.5)  # As on a busy host, where the thread may lose its core here.

    relay = Line(job.address, 1, 0, answer)
    monkeypatch.setattr(Line, "send", send_and_stall)
    for _ in ("the first start", "a restart"):
        launcher.open()
        process, _ = launcher.start(1)
        assert soon(process.ended) == Cause("exited with status 3")
        process.stop()
    close_both(lambda: launcher.dismiss(0), relay.close)


def test_an_error_in_handling_a_message_is_reported_at_once_and_by_name(job):
    def start_a_worker(message):
        raise OSError("Too many open files")

    controller, relay = Line(job.address, 0, 1, print), Line(job.address, 1, 0, start_a_worker)
    controller.send(StartWorker(1, {}))
    assert "OSError: Too many open files" in (soon(relay.trouble) or "no trouble")
    close_both(controller.close, relay.close)


def test_a_new_worker_gets_no_bytes_that_were_meant_for_an_earlier_one(job, monkeypatch):
    process = mock.Mock()
    monkeypatch.setattr("abreast.pool.hosts.relay.LocalProcess", lambda *_: process)
    monkeypatch.setattr("abreast.pool.hosts.relay.Line", mock.Mock())
    relay = _Relay(job, {})
    for message in StartWorker(2, {}), ChannelData(1, b"late"), ChannelData(2, b"request"):
        relay._handle(message)
    process.connection.sendall.assert_called_once_with(b"request")
