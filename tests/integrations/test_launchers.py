"""A framework that wants the devices for itself is stopped before it starts a process."""

import pytest
import torch
from torch import nn

import abreast
from tests.integrations.recipes import QUIET, regressor

pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.filterwarnings("ignore", "error:abreast"),  # The frameworks warn of much.
]

KEEP_ONE = r"already shares this model among cpu, cpu\. Keep one of the two\. To keep abreast, "


@pytest.fixture
def lightning():
    return pytest.importorskip("lightning")


def loader():
    return torch.utils.data.DataLoader(torch.randn(29, 4), 8)


def test_lightning_on_one_device_shares_the_model_at_the_top(lightning, parity):
    @parity(work="shared")
    def script(wrap):
        model = wrap(regressor())
        settings = {"accelerator": "cpu", "devices": 1, "precision": "64-true", **QUIET}
        lightning.Trainer(max_epochs=1, **settings).fit(model, loader())
        yield

    assert script.split_calls == {"Regressor"}


@pytest.mark.parametrize("strategy", ["auto", "ddp_spawn"])
@pytest.mark.parametrize("part", ["", "layers"])
def test_lightnings_ddp(lightning, monkeypatch, strategy, part):
    model = regressor()
    abreast.parallelize(model.get_submodule(part), "cpu*2")
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, **QUIET)
    monkeypatch.setattr(trainer.strategy.launcher, "launch", lambda *_, **__: pytest.fail("began"))
    with pytest.raises(RuntimeError, match=KEEP_ONE + r"write Trainer\(accelerator='cpu', devi"):
        trainer.fit(model, loader())


def test_a_model_that_is_parallelized_once_lightnings_ddp_has_begun(lightning, monkeypatch):
    model, trainer = regressor(), lightning.Trainer(accelerator="cpu", devices=2, **QUIET)
    monkeypatch.setattr(
        trainer.strategy.launcher, "launch", lambda *_, **__: abreast.parallelize(model, "cpu*2")
    )
    with pytest.raises(RuntimeError, match=KEEP_ONE):
        trainer.fit(model, loader())


def test_lightning_on_another_device_than_home(lightning, monkeypatch):
    model = abreast.parallelize(regressor(), "cpu*2")
    trainer = lightning.Trainer(accelerator="cpu", **QUIET)
    monkeypatch.setattr(type(trainer.strategy), "root_device", torch.device("cuda:0"))
    with pytest.raises(RuntimeError, match="batches on cuda:0, but abreast keeps the model on cpu"):
        trainer.validate(model=model, dataloaders=loader())


def test_fabrics_ddp(lightning):
    model = abreast.parallelize(nn.Linear(2, 2), "cpu*2")
    with pytest.raises(RuntimeError, match=KEEP_ONE + "write Fabric"):
        lightning.Fabric(accelerator="cpu", devices=2).setup(model)


def test_accelerates_ddp(monkeypatch):
    accelerate = pytest.importorskip("accelerate")
    accelerator = accelerate.Accelerator(cpu=True)
    monkeypatch.setattr(type(accelerator), "distributed_type", accelerate.DistributedType.MULTI_GPU)
    with pytest.raises(RuntimeError, match=KEEP_ONE + "start the script with plain `python`"):
        accelerator.prepare(abreast.parallelize(nn.Linear(2, 2), "cpu*2"))
