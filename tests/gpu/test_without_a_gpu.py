"""The code that only CUDA runs, on pretend GPUs. `make test-pretend` runs all GPU tests on them."""

import pytest

pytestmark = pytest.mark.pretend

UNTOUCHED = """
import torch, abreast

def contexts():
    cards = [n for n in range(4) if torch._C._cuda_hasPrimaryContext(n)]
    return [torch.cuda.get_device_properties(n).uuid[:2] for n in cards]

class Model(torch.nn.Linear):
    def forward(self, x):
        with open(self.log, "a") as log:
            print(*contexts(), file=log)
        return super().forward(x) * torch.ones(3).cuda()

model = abreast.parallelize(Model(4, 3), "cuda:3,1", shares=[1, 1])
model.log = LOG
for _ in range(2):
    model(torch.randn(8, 4)).sum().backward()
assert sorted(set(open(LOG))) == ["11\\n", "33\\n"], set(open(LOG))
assert contexts() == ["33"]
"""


def test_the_pretend_gpus_themselves(pretend):
    pretend("-m", "pytest", "-q", "tests/gpu/on_pretend/themselves.py")


@pytest.mark.timeout(400)
def test_faults_while_the_host_runs_ahead(pretend):
    pretend("-m", "pytest", "-q", "tests/gpu/on_pretend/faults.py", timeout=390)


@pytest.mark.timeout(400)
def test_the_waits_launches_and_memory_of_a_step(pretend):
    pretend("-m", "pytest", "-q", "tests/gpu/on_pretend/steps.py", timeout=390)


def test_what_batchnorm_asks_of_the_host(pretend):
    pretend("-m", "pytest", "-q", "tests/gpu/on_pretend/batch_norm.py")


@pytest.mark.timeout(400)
def test_the_links_and_nccls_settings(pretend):
    pretend("-m", "pytest", "-q", "tests/gpu/on_pretend/links.py", timeout=390)


@pytest.mark.timeout(400)
def test_the_optimizers_step_and_a_death_in_each_of_its_phases(pretend):
    chosen = "deaths or all-gather or outlasts or pattern or (scaler and fused) or zeroed_in_place"
    pretend("-m", "pytest", "-q", "tests/optim", "-m", "gpu", "-k", chosen, timeout=390)


MACHINES = {
    "full_and_broken_cards": {"cards": [{}, {"free": 0}, {}, {"error": "uncorrectable ECC error"}]},
    "a_card_that_hangs": {"cards": [{}, {"error": "hang"}]},
    "peer_copies_that_hang": {"peer_copies": "hang"},
    "corrupt_peer_copies_and_little_shared_memory": {
        "peer_copies": "corrupt",
        "shared_memory": "small",
    },
    "broken_nvls": {"nvls": "broken"},
    "a_slow_link": {"link": "slow"},
    "communicators_of_passing_teams": {"cards": [{}, {"model": "T4"}, {"model": "4090"}]},
    "four_rows_on_each_of_eight_cards": {"cards": [{}] * 8},
}


@pytest.mark.parametrize("name", MACHINES)
def test_start_up(pretend, name):
    test = f"tests/gpu/on_pretend/start_up.py::test_{name}"
    pretend("-m", "pytest", "-q", test, **MACHINES[name])


UNDER_TORCHRUN = """
import os, torch, abreast

abreast.pool.nccl_trial.PATIENCE_SECONDS = 1
os.environ["NCCL_PROTO"] = "Simple"  # The other ranks have to hear of it.
model = abreast.parallelize(torch.nn.Linear(4, 3), shares=[1, 1])
x = torch.randn(8, 4).cuda()
torch.testing.assert_close(model(x), x @ model.weight.T + model.bias)
facts = abreast.report(model).to_dict()
print(facts["transport"], [device["rows"] for device in facts["devices"]])
"""


def test_peer_copies_that_hang_under_torchrun(pretend, tmp_path):
    (script := tmp_path / "train.py").write_text(UNDER_TORCHRUN)
    job = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    command = "torch.distributed.run", *job, "--nproc-per-node=2", "-m", "abreast", "run", script
    done = pretend("-m", *command, cards=[{}, {}], peer_copies="hang")
    assert "nccl [4, 4]" in done.stdout
    assert "direct copies between the GPUs do not work here" in done.stderr


def test_the_check_for_real_hardware(pretend, tmp_path):
    pretend("-m", "tests.gpu.check", "--quick", "--output", tmp_path / "results", cards=[{}, {}])
    results = (tmp_path / "results").read_text()
    assert results.startswith("# abreast on pretend GPUs")
    assert "**ok** LSTM and GRU in float32: relative error" in results


BENCHMARK = """
from abreast.checks import schedule
from benchmarks import one_card

schedule.SECOND_AUDIT = one_card.REAL_STEPS + 2  # As in a real run, one falls due while it times.
one_card.main()
"""


def test_the_benchmark_for_one_card(pretend, tmp_path):
    done = pretend("-c", BENCHMARK, "--models", "vit", "--profile", tmp_path, cards=[{}])
    heading, _, row, summary = done.stdout.splitlines()
    assert heading.startswith("Toys")
    assert summary.endswith(f"worst {row.split()[-1]}.")
    assert "forward_pass" in (tmp_path / "vit.host.txt").read_text()
    pretend("-m", "pytest", "-q", "tests/gpu/on_pretend/one_card.py", cards=[{}])


def test_gpus_that_are_not_listed_are_never_touched(pretend, tmp_path):
    pretend("-c", f"LOG = {str(tmp_path / 'log')!r}\n{UNTOUCHED}")


@pytest.mark.timeout(400)
def test_the_gpu_tests(pretend):
    on_all = "autograd or batchnorm or randomness or checkpoints or hook or mask or bert"
    chosen = f"test_placement or test_transports or three_steps or (all_gpus and ({on_all}))"
    assert " passed" in pretend("-m", "pytest", "-q", "-m", "gpu", "-k", chosen, timeout=390).stdout
