"""A transport that corrupts its data is found out at start-up, and a slower one is used."""

import dataclasses

import pytest
import torch

from abreast.errors import AbreastWarning
from abreast.pool import Pool
from abreast.pool.launch import LocalLauncher, Rendezvous


class Corrupting(Rendezvous):
    def open(self, name, *args):
        transport = super().open(name, *args)
        if name == "gloo":
            receive = transport.receive
            transport.receive = lambda *given: [x.flip(0) for x in receive(*given)]
        return transport


class FaultyMachine(LocalLauncher):
    def open(self):
        rendezvous = super().open()
        return Corrupting(*(getattr(rendezvous, f.name) for f in dataclasses.fields(rendezvous)))


def test_wrong_values_lead_to_the_next_transport():
    pool = Pool(FaultyMachine((torch.device("cpu"),) * 2))
    pool.launcher.transports = ("gloo", "shared")
    try:
        with (
            pytest.warns(AbreastWarning, match="gloo failed its self-test .*scatter"),
            pool.session((0, 1)) as (worker_set, _),
        ):
            assert worker_set.transport.name == "shared"
    finally:
        pool.stop()
