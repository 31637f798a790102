"""The balancer, on made-up times: no test here looks at a clock."""

import random
from collections import defaultdict

from hypothesis import given, settings
from hypothesis import strategies as st

from abreast.balancing.ledger import Timing
from abreast.balancing.shares import Balancer, apportion

TOTAL = 96


def simulate(seconds, *, steps=60, overhead=0.0, noise=0.0, balances_by_speed=True, audited=True):
    """The rows of each step, if `seconds[rank](rows)` is how long a device takes."""
    balancer, chance = Balancer([1 / len(seconds)] * len(seconds)), random.Random(0)
    history = []
    if audited:
        balancer.timed_whole(TOTAL, seconds[0](TOTAL), 0.0)
    for _ in range(steps):
        if balances_by_speed and not balancer.pays(TOTAL):
            history.append({0: TOTAL})
            continue
        rows = balancer.rows(TOTAL, TOTAL, range(len(seconds)), balances_by_speed=balances_by_speed)
        busy = {at: seconds[at](n) * (1 + chance.uniform(-noise, noise)) for at, n in rows.items()}
        wall = max(busy.values()) + overhead * (len(rows) > 1)
        balancer.started(Timing(None, "", rows, busy=defaultdict(float, busy), wall=wall), TOTAL)
        history.append(rows)
    return history


def test_shares_follow_speed_and_then_stay():
    history = simulate([float, lambda rows: 2 * rows], noise=0.03)
    assert abs(history[-1][0] - 64) <= 2
    assert history[20:] == [history[-1]] * 40


def test_equal_devices_keep_equal_shares_despite_noise():
    split = [rows for rows in simulate([float] * 4, steps=300, noise=0.05) if len(rows) > 1]
    assert len(split) > 290
    assert all(rows == dict.fromkeys(range(4), 24) for rows in split)


def test_a_device_that_only_slows_the_step_gets_no_rows():
    assert simulate([float, float, lambda rows: 100 + rows])[-1] == {0: 48, 1: 48}


def test_a_call_stays_whole_where_splitting_does_not_pay():
    assert simulate([float, float], overhead=60)[20:] == [{0: TOTAL}] * 40
    assert simulate([float, float], overhead=20)[20:] == [{0: 48, 1: 48}] * 40


def test_home_never_gets_all_rows_for_a_trial():
    assert simulate([float, float], steps=3000, overhead=20) == [{0: 48, 1: 48}] * 3000


def test_a_batch_that_no_audit_has_run_whole_stays_split():
    assert simulate([float, float], overhead=60, audited=False) == [{0: 48, 1: 48}] * 60


def test_the_audit_shows_that_more_rows_would_cost_home_no_more_time():
    launch_bound = [lambda rows: 50.0] * 2  # Home's pace alone promises a gain of two.
    assert simulate(launch_bound, overhead=5)[20:] == [{0: TOTAL}] * 40


def test_without_measuring_nothing_depends_on_the_times():
    history = simulate([float, lambda rows: 9 * rows], overhead=900, balances_by_speed=False)
    assert history == [{0: 48, 1: 48}] * 60


@settings(derandomize=True, database=None)
@given(weights=st.lists(st.floats(0.01, 100), min_size=1, max_size=8), extra=st.integers(0, 500))
def test_all_rows_are_dealt_and_nobody_goes_without(weights, extra):
    total = 2 * len(weights) + extra
    rows = apportion(total, dict(enumerate(weights)), 2, {1: 2})
    assert sum(rows.values()) == total
    assert min(rows.values()) >= 2
    assert rows.get(1, 2) == 2
