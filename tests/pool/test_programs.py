"""Whole programs, started and stopped as a user would."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

# No __main__ guard, a class of its own, a loader that forks, and few files to spare.
PROGRAM = """
import os, resource, sys, time, torch, abreast
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
print("top", flush=True)

class Model(torch.nn.Linear):
    def forward(self, x):
        with open("pids", "a") as pids:
            print(os.getpid(), file=pids)
        time.sleep(0.05)
        return super().forward(x)

def train(steps):
    rows = torch.randn(8 * steps, 4)
    for x in torch.utils.data.DataLoader(rows, 8, num_workers=1, multiprocessing_context="fork"):
        model(x).sum().backward()
        print("step", flush=True)

model = abreast.parallelize(Model(4, 4), "cpu*2", shares=[1, 1])
try:
    train(9999)
except KeyboardInterrupt:
    open("pids", "w").close()
    train(2)
    print(len(set(open("pids"))), "took part", flush=True)
    train(9999)
"""


@pytest.fixture
def program(setup, tmp_path):
    """It was typed on standard input, and has made its first step."""
    (tmp_path / "temporary").mkdir()
    variables = {**os.environ, "TMPDIR": str(tmp_path / "temporary")}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [sys.executable, "-"], cwd=tmp_path, env=variables, text=True, process_group=0, **pipes
    ) as process:
        try:
            process.stdin.write(PROGRAM)
            process.stdin.close()
            assert [process.stdout.readline() for _ in range(2)] == ["top\n", "step\n"]
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def replicas(folder):
    found = [psutil.Process(int(pid)) for pid in set((folder / "pids").read_text().split())]
    assert len(found) == 2
    return found


def assert_end_within_three_seconds(processes):
    def running(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 3
    while any(map(running, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def press_ctrl_c_during_a_forward(program, folder):
    """Between steps Python may be running a finalizer, and would ignore its KeyboardInterrupt."""
    line = f"{program.pid}\n"
    forwards = (folder / "pids").read_text().count(line)
    while (folder / "pids").read_text().count(line) == forwards:
        assert program.poll() is None, program.stderr.read()
        time.sleep(0.002)
    os.killpg(program.pid, signal.SIGINT)


def test_training_goes_on_after_a_caught_ctrl_c_and_ends_at_the_next(program, tmp_path):
    press_ctrl_c_during_a_forward(program, tmp_path)
    answer = next((line for line in program.stdout if line != "step\n"), None)
    assert answer == "2 took part\n", answer or program.stderr.read()
    program.stdout.readline()
    processes = replicas(tmp_path)
    press_ctrl_c_during_a_forward(program, tmp_path)
    assert_end_within_three_seconds(processes)
    # The one that was caught is shown as the context of the other.
    assert program.stderr.read().splitlines().count("KeyboardInterrupt") == 2


def test_a_paused_controller_finds_its_workers_and_a_killed_one_leaves_none(setup, request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ABREAST_TIMEOUT", "1")
        program, folder = map(request.getfixturevalue, ("program", "tmp_path"))
    processes = replicas(folder)
    listening = [
        connection.laddr.ip
        for process in processes
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert set(listening) == ({"127.0.0.1"} if setup.forced else set())
    (worker,) = (process for process in processes if process.pid != program.pid)
    assert not [each for each in worker.memory_maps() if each.path.startswith("/dev/shm/")]

    program.send_signal(signal.SIGSTOP)
    time.sleep(2)
    program.send_signal(signal.SIGCONT)
    assert [program.stdout.readline() for _ in range(5)] == ["step\n"] * 5
    assert set(replicas(folder)) == set(processes)

    program.kill()
    assert_end_within_three_seconds(processes)
    made_by_others = ("pymp-", "torchinductor")
    assert all(path.name.startswith(made_by_others) for path in (folder / "temporary").iterdir())
