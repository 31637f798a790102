"""Each Python process has its own order for a set of strings, and `forward` may loop over one."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn

from tests.exactness.edges import LATE, STEPS, Net, batch

NAMES = [*"abcdefghijkl"]
"""Enough that two processes practically never agree on their order by chance."""


def heads():
    return nn.ParameterDict({name: torch.randn(4, 2) for name in NAMES})


def forward(net, x, names):
    h = net.a(x)
    return torch.cat([h @ net.heads[name] for name in set(names)], 1)


@pytest.mark.skipif("PYTHONHASHSEED" in os.environ, reason="all processes have one order")
def test_weights_in_another_order_are_noticed_between_audits(parity):
    @parity(warns="replicas make different calls.*PYTHONHASHSEED=0", work="shared")
    def script(wrap):
        model = wrap(Net(forward, heads=heads()))
        for step in STEPS:
            yield model(batch(), NAMES if step >= LATE else NAMES[:1])


SCRIPT = """
import os, torch, abreast
from tests.exactness.test_set_order import NAMES, Net, batch, forward, heads

os.environ["PYTHONHASHSEED"] = "42"  # As seeding helpers do. This process keeps its order.
model, x = Net(forward, heads=heads()), batch()
expected = model(x, NAMES)
abreast.parallelize(model, "cpu*2", shares=[1, 1], strict=True)
torch.testing.assert_close(model(x, NAMES), expected)
print(abreast.report(model).to_dict()["calls"][0]["split_calls"])
"""


def test_a_script_that_is_started_with_a_hash_seed_is_split():
    variables = {**os.environ, "PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT], env=variables, timeout=120)
    assert printed.split() == [b"1"]
