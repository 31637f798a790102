"""A seeded part of the check against OpInfo, and proof that the check can fail.

Both run in a process of their own: importing the database freezes torch's backend flags.
"""

import re
import subprocess
import sys
from pathlib import Path


def output_of(module, *arguments):
    command = [sys.executable, "-m", f"tests.sharding.{module}", *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_rules_agree_with_one_device():
    summary = output_of("opinfo", "--seeded")
    found = re.search(r"(\d+) ops, (\d+) cases \((\d+) without a gather\), 0 failures", summary)
    ops, cases, local = map(int, found.groups())
    assert ops > 400
    assert local > cases / 2 > 2000


def test_planted_bugs_are_caught():
    assert [line.split()[1] for line in output_of("planted").splitlines()] == ["caught"] * 6
