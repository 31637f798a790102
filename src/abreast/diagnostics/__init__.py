"""Tools that tell the user what ran in parallel, whether it was right, and what to change.

report           what a model's calls did, with `report_facts`, `report_advice` and `report_view`
verify           compares the user's own step split and on one device, with `verify_runs` and
                 `verify_comparison`; the result is `verification`
machine_checkup  `abreast doctor`: the facts from `machine`, and the findings of `machine_checks`
never_called     warns of a parallelized model that the script trains without
home_work        warns when home keeps most of the work; `stack_samples` finds work outside models
"""

from torch import nn

from abreast.api import lookup, on_parallelize
from abreast.diagnostics import home_work, never_called


def install() -> None:
    """Have each model that is parallelized on several devices watched for the two warnings."""
    on_parallelize(_watch)


def _watch(model: nn.Module) -> None:
    if (parallel := lookup(model)) is not None and parallel.pool is not None:
        parallel.review = home_work.Reviewer(parallel.ledger)
        never_called.watch(model)
