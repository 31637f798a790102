import json
import subprocess
import sys

import pytest

from tests.support.pretend import build


@pytest.fixture(scope="session")
def pretend():
    """Runs Python on pretend GPUs, in a process of its own, and fails unless it succeeds."""
    if reason := build.obstacle():
        pytest.skip(reason)
    library = build.build()

    def run(*arguments, timeout=170, **machine):
        done = subprocess.run(
            [sys.executable, *arguments],
            env={**build.environment(library), "PRETEND_MACHINE": json.dumps(machine)},
            cwd=build.HERE.parents[2],
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
        return done

    return run
