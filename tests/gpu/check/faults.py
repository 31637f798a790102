"""Things go wrong in the middle of training on two GPUs. Each function needs a fresh process."""

import contextlib
import copy
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

import abreast
from abreast.errors import AbreastWarning
from abreast.pool import pool_for
from tests.gpu.check.results import PRETEND, Skip, gpus


class Model(nn.Module):
    """It is told what to do through files, so that its own state stays the same."""

    def __init__(self, hidden):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(16, hidden), nn.Tanh(), nn.Linear(hidden, 3), nn.BatchNorm1d(3)
        )
        self.home, self.folder = os.getpid(), None

    def order(self, name):
        path = f"{self.folder}/{name}"
        return float(Path(path).read_text()) if self.folder and os.path.exists(path) else None

    def forward(self, x, labels):
        if os.getpid() != self.home:
            Path(f"{self.folder}/worker").write_text(str(os.getpid()))
            if fraction := self.order("memory"):
                torch.cuda.set_per_process_memory_fraction(fraction)
        return F.cross_entropy(self.layers(x), labels)


def _keep_busy(seconds, worker):
    torch.cuda._sleep(int(seconds * 1.5e9))  # In cycles of about 1.5 GHz.


class Training:
    """A model on several GPUs, beside its plain twin on the CPU."""

    def __init__(self, devices=None, rows=32, hidden=32):
        torch.manual_seed(0)
        self._folder, self._rows = tempfile.TemporaryDirectory(), rows
        self.plain = Model(hidden).double()
        self.model, devices = copy.deepcopy(self.plain), devices or gpus(2)
        self.model.folder = self._folder.name
        abreast.parallelize(self.model, devices, shares=[1] * len(devices))
        self._pool = pool_for(tuple(torch.device("cuda", index) for index in devices))
        self._optimizers = [torch.optim.SGD(m.parameters(), 0.01) for m in (self.model, self.plain)]

    @contextlib.contextmanager
    def ordering(self, name, value=1.0):
        path = Path(self._folder.name, name)
        path.write_text(str(value))
        try:
            yield
        finally:
            path.unlink()

    def batch(self):
        return torch.randn(self._rows, 16).double(), torch.randint(3, (self._rows,))

    def step(self, before_backward=lambda: None):
        batch = self.batch()
        losses = self.model(*(each.cuda() for each in batch)), self.plain(*batch)
        before_backward()
        for loss, optimizer in zip(losses, self._optimizers, strict=True):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    def step_with_a_late_reduce(self, seconds, meanwhile):
        """The worker's GPU is `seconds` behind. Another thread acts while home waits for it."""
        if (transport := self.report()["transport"]) != "nccl":
            raise Skip(f"over {transport} no collective is queued on a GPU")
        timer = threading.Timer(1, meanwhile)

        def fall_behind():
            with self._pool.session((0, 1)) as (_, session):
                session.send({1: partial(_keep_busy, seconds)})
                session.values()
            timer.start()

        self.step(fall_behind)
        timer.join()

    def report(self):
        return abreast.report(self.model).to_dict()

    def assert_equal(self):
        found, expected = self.model.state_dict(), self.plain.state_dict()
        torch.testing.assert_close(found, expected, check_device=False)

    def assert_trains(self, steps=4):
        Path(self._folder.name, "worker").unlink(missing_ok=True)
        for _ in range(steps):
            self.step()
        self.assert_equal()
        assert self.model.order("worker"), "no worker took part"
        return self

    def kill_worker(self):
        os.kill(int(self.model.order("worker")), signal.SIGKILL)


@contextlib.contextmanager
def raises(*phrases):
    try:
        yield
    except RuntimeError as error:
        if not all(phrase in str(error) for phrase in phrases):
            raise
    else:
        raise AssertionError("nothing was raised")


@contextlib.contextmanager
def warns(phrase):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    texts = [str(each.message) for each in caught]
    assert any(phrase in text for text in texts), f"no warning says {phrase!r}: {texts}"


def _call_with_a_bad_label(training, row):
    x, labels = training.batch()
    labels[row] = 3
    training.model(x.cuda(), labels.cuda()).item()


def bad_label_on_a_worker():
    training, start = Training().assert_trains(), time.monotonic()
    with raises("abreast", f"cuda:{gpus(2)[1]}", "label", "CUDA_LAUNCH_BLOCKING"):
        _call_with_a_bad_label(training, -1)
    seconds = time.monotonic() - start
    training.assert_trains()
    return f"raised after {seconds:.1f} s, and training went on"


def bad_label_on_home():
    training = Training().assert_trains()
    with raises("CUDA error"):
        _call_with_a_bad_label(training, 0)
    abreast.shutdown()
    return "it fails as on one GPU, and the workers can be stopped"


def killed_worker():
    training, start = Training().assert_trains(), time.monotonic()
    training.kill_worker()
    with warns("was killed"):
        training.assert_trains()
    return f"the same numbers, {time.monotonic() - start:.1f} s later"


def shutdown_during_a_reduce():
    training = Training().assert_trains()
    training.step_with_a_late_reduce(3, abreast.shutdown)
    training.assert_equal()
    return "the step was finished first"


def ctrl_c_during_a_reduce():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    training = Training().assert_trains()
    with contextlib.suppress(KeyboardInterrupt):
        training.step_with_a_late_reduce(20, partial(os.kill, os.getpid(), signal.SIGINT))
        raise AssertionError("the interrupt was lost")
    training.assert_trains()
    return "the step was left out, and training went on"


def death_during_a_reduce():
    training = Training().assert_trains()
    with warns("was killed"):
        training.step_with_a_late_reduce(20, training.kill_worker)
    training.assert_trains()
    return "the pass was repeated, with the same numbers"


def stuck_during_a_reduce():
    training = Training().assert_trains()
    with mock.patch.dict(os.environ, ABREAST_TIMEOUT="3"):
        with warnings.catch_warnings(action="error", category=AbreastWarning):
            training.step(lambda: time.sleep(4))  # Collectives that have ended are no stall.
        with warns("was stuck for 3 s"):
            training.step_with_a_late_reduce(30, lambda: None)
    training.assert_trains()
    return "the pass was repeated, with the same numbers"


def out_of_memory():
    rows, hidden = (256, 1 << 12) if PRETEND else (1024, 1 << 16)
    training, devices = Training(rows=rows, hidden=hidden), gpus(2)
    total = torch.cuda.get_device_properties(devices[1]).total_memory
    # Half of the rows need three tensors of their activations' size, in the backward pass.
    room = 2.5 * (rows // 2) * hidden * 8
    with training.ordering("memory", room / total), warns("ran out of memory"):
        training.assert_trains(steps=3)
    share = training.report()["devices"][1]["share"]
    assert share < 0.5, "no rows moved"
    return f"the same numbers, with {share:.0%} of the rows on the cramped GPU"


FILL = """
import sys, torch
held = []
while (free := torch.cuda.mem_get_info(1)[0]) > 1 << 27:
    held.append(torch.empty(free // 2, dtype=torch.uint8, device="cuda:1"))
print(flush=True)
sys.stdin.read()
"""


def full_card():
    if gpus() == [0, 0]:
        raise Skip("it takes two GPUs")
    command = [sys.executable, "-c", "print()" if PRETEND else FILL]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as filler:
        assert filler.stdout.readline(), "cuda:1 could not be filled"
        training = Training(gpus(3))
        with warns("without cuda:1"):
            for _ in range(3):
                training.step()
        training.assert_equal()
    if len(gpus()) == 2:
        return "it was dropped, with a warning"
    assert training.assert_trains().report()["transport"] == "nccl", "the others lost NCCL"
    return "it was dropped, with a warning, and the others kept NCCL"
