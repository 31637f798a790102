"""Odd surroundings work, or run on one device with the reason."""

import concurrent.futures
import copy
import importlib.util
import logging
import os
import sys
import threading

import pytest
import torch
from torch import nn

import abreast
from abreast.pool.launch import LocalLauncher
from abreast.transport.arena import Arena
from tests.support.training import Net, mlp, score, train


def test_a_lock_a_logger_and_a_file_that_forward_leaves_alone(parity, tmp_path):
    def forward(m, x):
        with m.lock:
            m.logger.debug("called")
            return m.f(x)

    @parity
    def script(wrap):
        with open(tmp_path / "notes", "w") as file:
            gear = {"lock": threading.Lock(), "logger": logging.getLogger("x"), "file": file}
            yield from train(wrap(Net(forward, f=mlp(), numbers=(n for n in ()), **gear)))


def test_a_file_that_forward_writes_to_is_written_once(parity, tmp_path):
    @parity(warns="`file`, which cannot be sent")
    def script(wrap):
        with open(tmp_path / "notes", "w") as file:
            yield from train(wrap(Net(lambda m, x: m.f(x * m.file.write("a")), f=mlp(), file=file)))
        yield (tmp_path / "notes").read_text()


def test_a_class_that_a_worker_cannot_import_is_sent_by_value(parity, tmp_path, monkeypatch):
    path = tmp_path / "nowhere.py"
    path.write_text("import torch\nclass Hidden(torch.nn.Sequential): pass")
    spec = importlib.util.spec_from_file_location("nowhere", path)
    monkeypatch.setitem(sys.modules, "nowhere", importlib.util.module_from_spec(spec))
    spec.loader.exec_module(sys.modules["nowhere"])

    @parity
    def script(wrap):
        yield from train(wrap(sys.modules["nowhere"].Hidden(mlp())))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_calls_the_model_and_changes_it(parity):
    @parity
    def script(wrap):
        model, x = wrap(mlp()), torch.randn(13, 4)
        expected = model(x)
        if not (child := os.fork()):
            try:
                right = torch.allclose(model(x), expected)
                model[0].weight.data.zero_()
                abreast.shutdown()
                os._exit(not right)
            finally:
                os._exit(2)
        yield os.waitpid(child, 0)[1]
        yield from train(model)


def test_calls_from_several_threads(parity):
    @parity(work="shared")
    def script(wrap):
        model = wrap(mlp())
        weight = model[0].weight  # During another thread's call, a stand-in is there.

        def slope(x):
            return torch.autograd.grad(model(x).sin().sum(), weight)

        with concurrent.futures.ThreadPoolExecutor(4) as threads:
            yield list(threads.map(slope, torch.randn(16, 13, 4)))


def test_a_copy_that_another_thread_makes_during_calls_is_plain(setup):
    model = abreast.parallelize(nn.Sequential(mlp(), mlp(3)), setup.devices, shares=setup.shares)
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        training, found = thread.submit(list, train(model, steps=30)), []
        while not training.done():
            found += [set(vars(part)) for part in copy.deepcopy(model).modules()]
    assert len(training.result()) == 30
    assert {*map(frozenset, found)} == {frozenset(vars(part)) for part in mlp().modules()}


def test_a_forward_that_calls_its_parts_from_threads(parity):
    def forward(m, x):
        with concurrent.futures.ThreadPoolExecutor(2) as threads:
            return sum(threads.map(lambda part: part(x), m.parts))

    @parity(warns="", work=None)
    def script(wrap):
        yield from train(wrap(Net(forward, parts=nn.ModuleList([mlp(), mlp()]))), steps=2)


def nested(value, depth):
    for _ in range(depth):
        value = [value]
    return value


def cyclic():
    ring = []
    ring.append(ring)
    return ring


@pytest.mark.parametrize(
    ("extra", "reason"),
    [(lambda: nested(1, 5000), "more than 64 deep"), (cyclic, "list contains itself")],
)
def test_inputs_that_are_too_deep_or_cyclic(parity, extra, reason):
    @parity(warns=reason)
    def script(wrap):
        model = wrap(Net(lambda m, x, extra: m.f(x), f=mlp()))
        yield from train(model, lambda: score(model(torch.randn(13, 4), extra())))


def test_replicas_divide_the_threads_and_the_user_gets_them_back(setup, tmp_path):
    def forward(m, x):
        with open(m.log, "a") as log:
            log.write(f"{torch.get_num_threads()} ")
        return m.f(x)

    before, log = torch.get_num_threads(), tmp_path / "threads"
    model = abreast.parallelize(Net(forward, f=mlp(), log=log), setup.devices, shares=[1, 1])
    torch.set_num_threads(6)
    try:
        for _ in range(2):
            log.write_text("")
            model(torch.ones(8, 4)).sum().backward()
        assert (log.read_text(), torch.get_num_threads()) == ("3 3 ", 6)
    finally:
        torch.set_num_threads(before)


def test_a_python_that_was_built_without_memfd_create(parity, monkeypatch):
    """As conda's is."""
    abreast.shutdown()
    monkeypatch.delattr(os, "memfd_create", raising=False)
    os.close(Arena().descriptor)  # The process's own arena may have been made by another test.

    @parity
    def script(wrap):
        yield from train(wrap(mlp()))


def test_an_ended_pools_store_never_touches_a_file_that_the_script_opens_later(tmp_path):
    launcher = LocalLauncher((torch.device("cpu"),) * 2)
    store = launcher.open().open_store()
    store.set("key", "value")
    launcher.close()
    with open(tmp_path / "checkpoint", "wb"):  # It gets the lowest free descriptor.
        store.set("late", "as from a thread that was left behind")
        del store
    assert (tmp_path / "checkpoint").read_bytes() == b""
