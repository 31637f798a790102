"""A model on several GPUs beside its plain twin on the CPU, and ways to reach its workers."""

import copy
import os

import torch
import torch.nn.functional as F
from torch import nn

import abreast
from abreast.pool import pool_for
from tests.support.training import mlp


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.home = nn.Sequential(mlp(), nn.BatchNorm1d(3)), os.getpid()
        self.error = None
        """What a worker raises, and a file that makes it happen just once."""

    def forward(self, x, labels):
        if self.error and os.getpid() != self.home and os.path.exists(self.error[1]):
            os.remove(self.error[1])
            raise self.error[0]
        return F.cross_entropy(self.body(x), labels)


class Twins:
    def __init__(self, count):
        self.plain = Classifier().double()
        devices = tuple(torch.device("cuda", index) for index in range(count))
        self.model = abreast.parallelize(copy.deepcopy(self.plain), devices, shares=[1] * count)
        self.pool = pool_for(devices)
        self._optimizers = [torch.optim.SGD(m.parameters(), 0.1) for m in (self.model, self.plain)]

    def step(self, before_backward=lambda: None):
        """Returns the losses of the model and of its twin."""
        x, labels = torch.randn(16, 4, dtype=torch.float64), torch.randint(3, (16,))
        loss = self.model(x.cuda(), labels.cuda())
        before_backward()
        losses = loss, self.plain(x, labels)
        for each, optimizer in zip(losses, self._optimizers, strict=True):
            optimizer.zero_grad()
            each.backward()
            optimizer.step()
        return [each.detach() for each in losses]

    def assert_equal(self):
        found, expected = self.model.state_dict(), self.plain.state_dict()
        torch.testing.assert_close(found, expected, check_device=False)

    def assert_trains(self, transport="nccl", working=(0, 1)):
        def rows():
            return [each["rows"] for each in abreast.report(self.model).to_dict()["devices"]]

        self.step()
        before = rows()
        self.step()
        self.assert_equal()
        assert {at for at, now in enumerate(rows()) if now > before[at]} == {*working}
        assert abreast.report(self.model).to_dict()["transport"] == transport

    def on_worker(self, request):
        with self.pool.session(self.pool.ranks) as (_, session):
            session.send({1: request})
            return session.values()[1]


def keep_busy(seconds, worker=None):
    torch.cuda._sleep(int(seconds * 1000 * torch.cuda.get_device_properties().clock_rate))
