"""Which cases of `make check-gpu` run side by side."""

import pytest

from benchmarks.real_models import REAL_MODELS
from tests.gpu.check import habits
from tests.gpu.check.cases import CASES, Case, joined
from tests.gpu.check.lanes import side_by_side


def company(cases, lanes, gigabytes):
    """For each case: the names of those that were running once it had started."""
    running, seen = [], {}

    class Job:
        def __init__(self, case):
            running.append(name := case.name)
            self.name, seen[name] = name, "".join(running)

        def has_ended(self):
            return True

    for job in side_by_side(cases, Job, lanes, gigabytes):
        running.remove(job.name)
    return seen


@pytest.mark.parametrize(
    ("lanes", "gigabytes", "expected"),
    [
        (8, 100, {"a": "a", "b": "ab", "d": "abd", "c": "c"}),
        (2, 100, {"a": "a", "b": "ab", "d": "bd", "c": "c"}),
        (8, 12, {"a": "a", "d": "ad", "b": "b", "c": "c"}),
    ],
)
def test_cases_share_the_machine_as_far_as_they_fit(lanes, gigabytes, expected):
    cases = [Case("a", 1), Case("b", 1, 30), Case("c", 1, alone=True), Case("d", 1)]
    assert company(cases, lanes, gigabytes) == expected


def test_every_model_and_habit_has_a_case():
    arguments = {case.name.split()[0]: case.name.split()[1:] for case in joined(CASES)}
    assert sorted(arguments["models.run"]) == sorted(REAL_MODELS)
    assert sorted(arguments["habits.run"]) == sorted(habits.GROUPS)
