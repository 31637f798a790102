"""Runs the cases, the most telling first, each in a process of its own and within a time limit."""

import argparse
import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from tests.gpu.check import results

NEEDED = {name: name for name in ("torch", "numpy", "cloudpickle", "rich")}
NEEDED["pynvml"] = "nvidia-ml-py"


class Case(NamedTuple):
    name: str
    """A module of this package, and a function in it or a fault."""
    seconds: int
    environment: dict[str, str] | None = None


CASES = [
    Case("machine.versions", 40),
    Case("exactness.float32", 120),
    Case("faults.bad_label_on_a_worker", 70),
    Case("faults.killed_worker", 70),
    Case("speed.compare", 130),
    Case("exactness.fewer_bits", 80),
    Case("faults.shutdown_during_a_reduce", 60),
    Case("faults.death_during_a_reduce", 60),
    Case("faults.out_of_memory", 70),
    Case("exactness.compiled", 120),
    Case("faults.ctrl_c_during_a_reduce", 70),
    Case("faults.bad_label_on_home", 50),
    # Pretend GPUs count memory for each process, so their card has to be declared full.
    Case("faults.full_card", 70, {"PRETEND_MACHINE": '{"cards": [{}, {"free": 0}, {}]}'}),
    Case("exactness.over_gloo", 60, {"ABREAST_TRANSPORT": "gloo"}),
    Case("machine.doctor", 70),
]
QUICK = ["machine.versions", "exactness.float32"]


def run(case, seconds):
    command = [sys.executable, "-X", "faulthandler", "-m", "tests.gpu.check.run", case.name]
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(
            command,
            env={"NCCL_DEBUG": "WARN", **os.environ, **(case.environment or {})},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=0,
        )
        try:
            status = process.wait(seconds)
            trouble = f"its process ended with status {status}" if status else None
        except subprocess.TimeoutExpired:
            trouble = f"no end after {seconds:.0f} s"
            process.send_signal(signal.SIGUSR1)  # It prints where each thread is.
            time.sleep(1)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):  # It can be stuck in the driver.
                process.wait(5)
        output.seek(0)
        return trouble, output.read()


def main():
    parser = argparse.ArgumentParser(prog="make check-gpu", description=__doc__)
    parser.add_argument("cases", nargs="*", help="parts of the names of the cases to run")
    parser.add_argument("--quick", action="store_true", help="only versions and float32")
    parser.add_argument("--minutes", type=float, default=7.5, help="later cases are left out")
    parser.add_argument("--output", type=Path, default=Path("check-gpu.md"))
    options = parser.parse_args()
    if missing := [name for module, name in NEEDED.items() if not importlib.util.find_spec(module)]:
        sys.exit(f"{sys.executable} lacks what abreast needs: pip install {' '.join(missing)}")
    wanted = QUICK if options.quick else options.cases or [""]
    cases = [case for case in CASES if any(part in case.name for part in wanted)]
    if not cases:
        parser.error(f"no such case. There are: {', '.join(case.name for case in CASES)}")

    os.environ[results.FILE_VARIABLE] = str(options.output.resolve())
    options.output.write_text("")
    results.write("# abreast on " + ("pretend GPUs\n" if results.PRETEND else "real GPUs\n"))
    if results.PRETEND:
        results.write("They compute on the CPU: no figure here says anything about a GPU.\n")
    deadline, shown = time.monotonic() + 60 * options.minutes, 0
    for case in cases:
        # Pretend GPUs share a few cores, perhaps with other jobs.
        limit, left = case.seconds * (4 if results.PRETEND else 1), deadline - time.monotonic()
        trouble, output = run(case, min(limit, left)) if left > 15 else ("no end", "")
        before, text = shown, options.output.read_text()
        if trouble and trouble.startswith("no end") and left < limit:
            results.record("unfinished", case.name, "time is up; name it to run it alone", output)
        elif trouble:
            results.record("FAILED", case.name, trouble, output)
        elif "**FAILED**" in text[before:] and output.strip():
            results.record("output", case.name, "what it printed", output)
        shown = len(text := options.output.read_text())
        print(text[before:], end="", flush=True)
        if case.name == "machine.versions" and "**FAILED**" in text:
            break
    counts = Counter(line.split("**")[1] for line in text.splitlines() if line.startswith("- **"))
    summary = ", ".join(
        f"{counts[each]} {each}" for each in ("ok", "FAILED", "skipped", "unfinished")
    )
    results.write(f"\n{summary}.")
    print(f"\n{summary}. The results are in {options.output}.")
    sys.exit(bool(counts["FAILED"] or (results.PRETEND and counts["unfinished"])))


main()
