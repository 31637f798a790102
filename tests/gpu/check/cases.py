"""The list of cases.

To add one, write a function that calls `results.check` for each thing that it shows, and give it a
line here. A script that only has to give one GPU's numbers needs less: see `habits.habit`.
"""

from typing import NamedTuple


class Case(NamedTuple):
    """What runs in one process."""

    name: str
    """A module of this package, a dot, a function in it, and any arguments, with spaces between."""
    seconds: int
    """Its time limit, when it runs alone."""
    gigabytes: int = 5
    """An estimate of the most that it takes of one card, with the contexts of its processes."""
    alone: bool = False
    """It times something, or disturbs whatever else runs on the cards."""
    environment: dict[str, str] | None = None


VERSIONS = Case("machine.versions", 40, alone=True)
QUICK = ["exactness.float32"]

# The slowest start first, so that they end with the others.
CASES = [
    Case("habits.run compiled", 150),
    Case("exactness.float32", 120),
    Case("attention.with_exact_dropout", 90),
    Case("models.run llama", 120, 28),
    Case("models.run bert bert_padded", 120, 10),
    Case("models.run resnet50 resnet50_local", 120, 12),
    Case("faults.bad_label_on_a_worker", 70),
    Case("faults.killed_worker", 70),
    Case("habits.run streams", 90),
    Case("habits.run language", 120),
    Case("exactness.compiled", 120),
    Case("habits.run flex", 150),
    Case("models.run llama_lora_padded", 120, 14),
    Case("models.run gpt2", 90, 16),
    Case("models.run vit", 90, 10),
    Case("habits.run kernels", 120),
    Case("habits.run step", 90),
    Case("exactness.fewer_bits", 80),
    Case("faults.shutdown_during_a_reduce", 60),
    Case("faults.death_during_a_reduce", 60),
    Case("faults.ctrl_c_during_a_reduce", 70),
    Case("faults.stuck_during_a_reduce", 70),
    Case("faults.out_of_memory", 70, 8),
    Case("models.run resnet18_cifar translator", 90),
    Case("faults.bad_label_on_home", 50),
    Case("exactness.over_gloo", 60, environment={"ABREAST_TRANSPORT": "gloo"}),
    Case("machine.doctor", 70),
    # Pretend GPUs count memory for each process, so their card has to be declared full.
    Case(
        "faults.full_card",
        70,
        alone=True,
        environment={"PRETEND_MACHINE": '{"cards": [{}, {"free": 0}, {}]}'},
    ),
    Case("speed.compare", 130, alone=True),
]


def joined(cases: list[Case]) -> list[Case]:
    """Make one case of all that call the same function. Toys take less time than their imports."""
    by_function: dict[str, Case] = {}
    for case in cases:
        function, _, arguments = case.name.partition(" ")
        if first := by_function.get(function):
            case = first._replace(name=f"{first.name} {arguments}")
        by_function[function] = case
    return [*by_function.values()]
