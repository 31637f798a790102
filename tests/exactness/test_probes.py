"""A torch release that changes a private behaviour gets one device's numbers, and a warning."""

import pytest
import torch

from abreast import torch_private
from abreast.checks import probes
from tests.exactness.edges import Net, batch


@pytest.fixture
def probed_anew():
    probes.changed_behaviour.cache_clear()
    yield
    probes.changed_behaviour.cache_clear()


@pytest.mark.parametrize("name", probes.PROBES)
def test_this_torch_passes(name):
    assert probes.PROBES[name]()


def test_the_callers_modes_do_not_reach_the_probes(probed_anew):
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        assert probes.changed_behaviour() is None


def gone(*_):
    raise AttributeError


CHANGES = {
    "set_backward": (lambda ctx, backward: None, "backward can be replaced"),
    "checkpoint_makers": (list, "a checkpoint hands its recomputation"),
    "backward_keeps_graph": (lambda: True, "tells its kind"),
    "backward_inputs": (list, "which gradients it was asked for"),
    "node_number": (lambda node: 0, "later nodes first"),
    "hook_table": (lambda tensor: {}, "hooks go into the table"),
    "transformed": (lambda: None, "around a call can be seen"),
    "dict_version": (len, "version shows each write"),
    "REGISTRIES": (torch_private.REGISTRIES[::-1], "finds its weights, then its buffers"),
    "base_of": (gone, "attributes of tensors and storages"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_behaviour_keeps_calls_on_one_device(parity, probed_anew, monkeypatch, name):
    changed, probe = CHANGES[name]
    monkeypatch.setattr(torch_private, name, changed)

    @parity(work="home", warns=probe)
    def run(wrap):
        model = wrap(Net())
        for _ in range(3):
            (loss := model(batch()).square().sum()).backward()
            yield loss

    assert len(run.warnings) == 1
    assert not run.split_calls
