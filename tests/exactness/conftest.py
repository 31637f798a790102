from collections import Counter
from pathlib import Path

import pytest

from tests.support.setups import GLOO, SETUPS

ONE_IN = 4
"""Of a test's cases, this few also run on Gloo. `-k gloo` runs them all."""


def pytest_collection_modifyitems(config, items):
    seen, left_out = Counter(), []
    for item in () if config.option.keyword else items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if item.path.parent == Path(__file__).parent and parameters.get("setup") == GLOO:
            if seen[item.function] % ONE_IN:
                left_out.append(item)
            seen[item.function] += 1
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(params=SETUPS)
def setup(request, monkeypatch):
    return request.param.use(monkeypatch)
