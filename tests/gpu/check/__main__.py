"""Runs the cases, each in a process of its own and within a time limit, and side by side."""

import argparse
import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.gpu.check import results
from tests.gpu.check.cases import CASES, QUICK, VERSIONS, joined
from tests.gpu.check.lanes import side_by_side

NEEDED = {name: name for name in ("torch", "numpy", "cloudpickle", "rich")}
NEEDED["pynvml"] = "nvidia-ml-py"
LEAST_SECONDS = 15
"""A case is not started with less time left."""


class Process:
    """One case at work. It has a file of results of its own, so that no two cases' lines mix."""

    def __init__(self, case, limit, left, folder, threads):
        self.case, self._is_cut_short, self._seconds = case, left < limit, min(limit, left)
        self._deadline = time.monotonic() + self._seconds
        own = Path(tempfile.mkdtemp(dir=folder))
        self._results, self._output, self._process = own / "results", own / "output", None
        self._results.touch()
        defaults = {"NCCL_DEBUG": "WARN", "OMP_NUM_THREADS": str(threads)}
        variables = {**(case.environment or {}), results.FILE_VARIABLE: str(self._results)}
        command = [sys.executable, "-X", "faulthandler", "-m", "tests.gpu.check.run"]
        with self._output.open("w") as output:
            if left > LEAST_SECONDS:
                self._process = subprocess.Popen(
                    [*command, *case.name.split()],
                    env={**defaults, **os.environ, **variables},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    process_group=0,
                )

    def has_ended(self):
        is_running = self._process and self._process.poll() is None
        return not is_running or time.monotonic() > self._deadline

    def output(self):
        return self._output.read_text(errors="replace")

    def kill(self):
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):  # It can be stuck in the driver.
                process.wait(5)

    def finish(self):
        """End what is left of the case, and return its part of the file."""
        status = self._process.poll() if self._process else None
        if self._process and status is None:
            self._process.send_signal(signal.SIGUSR1)  # It prints where each thread is.
            time.sleep(1)
        self.kill()
        text, name, output = self._results.read_text(), self.case.name, self.output()
        if status is None and self._is_cut_short:
            verdict = "unfinished", "time is up; name it to run it alone"
        elif status is None:
            verdict = "FAILED", f"no end after {self._seconds:.0f} s"
        elif status:
            verdict = "FAILED", f"its process ended with status {status}"
        elif not text:
            verdict = "FAILED", "it has checked nothing"
        elif "**FAILED**" in text and output.strip():
            verdict = "output", "what it printed"
        else:
            return text
        return text + results.entry(verdict[0], name, verdict[1], output)


def parse_options():
    parser = argparse.ArgumentParser(prog="make check-gpu", description=__doc__)
    parser.add_argument("cases", nargs="*", help="parts of the names of the cases to run")
    parser.add_argument("--quick", action="store_true", help="only versions and float32")
    parser.add_argument("--minutes", type=float, default=7.5, help="later cases are left out")
    parser.add_argument("--jobs", type=int, help="the most cases at once; by default, by the cores")
    parser.add_argument("--output", type=Path, default=Path("check-gpu.md"))
    options = parser.parse_args()
    if options.jobs is not None and options.jobs < 1:
        parser.error("--jobs must be at least 1")
    wanted, names = QUICK if options.quick else options.cases or [""], [VERSIONS, *CASES]
    if not any(part in case.name for case in names for part in wanted):
        parser.error(f"no such case. There are: {', '.join(case.name for case in names)}")
    cases = [case for case in CASES if any(part in case.name for part in wanted)]
    options.cases = joined(cases) if results.PRETEND else cases
    return options


def run_cases(options, stack):
    """Yield each case's part of the file, as the case ends."""
    deadline, cores = time.monotonic() + 60 * options.minutes, len(os.sched_getaffinity(0))
    folder, lanes = stack.enter_context(tempfile.TemporaryDirectory()), 1

    def start(case):
        beside = 1 if case.alone else lanes
        # Cases take turns on a card. Pretend GPUs share a few cores, perhaps with other jobs.
        limit = case.seconds * (4 if results.PRETEND else min(beside, 2))
        process = Process(case, limit, deadline - time.monotonic(), folder, max(cores // beside, 1))
        stack.callback(process.kill)
        return process

    (versions,) = side_by_side([VERSIONS], start, 1, 0)
    yield (text := versions.finish())
    if not text.startswith("- **ok**") or "- **FAILED**" in text:
        return
    room = json.loads(next(x for x in versions.output().splitlines() if x.startswith("{")))
    # A case has a process for each replica, and they spend a part of their time waiting.
    lanes = options.jobs or max(3 * cores // (2 * room["replicas"]), 1)
    for process in side_by_side(options.cases, start, lanes, room["free_gigabytes"]):
        yield process.finish()


def main():
    options, began = parse_options(), time.monotonic()
    if missing := [name for module, name in NEEDED.items() if not importlib.util.find_spec(module)]:
        sys.exit(f"{sys.executable} lacks what abreast needs: pip install {' '.join(missing)}")
    text = "# abreast on " + ("pretend GPUs\n\n" if results.PRETEND else "real GPUs\n\n")
    if results.PRETEND:
        text += "They compute on the CPU: no figure here says anything about a GPU.\n\n"
    options.output.write_text(text)
    with contextlib.ExitStack() as stack:
        for part in run_cases(options, stack):
            print(part, end="", flush=True)
            options.output.write_text(text := text + part)
    counts = Counter(line.split("**")[1] for line in text.splitlines() if line.startswith("- **"))
    summary = ", ".join(
        f"{counts[each]} {each}" for each in ("ok", "FAILED", "skipped", "unfinished")
    )
    summary += f", in {time.monotonic() - began:.0f} s."
    options.output.write_text(f"{text}\n{summary}\n")
    print(f"\n{summary} The results are in {options.output}.")
    sys.exit(bool(counts["FAILED"] or (results.PRETEND and counts["unfinished"])))


main()
