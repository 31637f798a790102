"""Models at their real sizes train with every call split and no warning, and pass `verify`."""

import gc
import warnings

import torch

import abreast
from abreast.errors import AbreastWarning
from benchmarks.real_models import REAL_MODELS
from tests.gpu.check.results import check, gpus
from tests.gpu.check.twins import assert_shared, need

STEPS = 5


def _train_and_verify(subject):
    need(*subject.needs)
    torch.manual_seed(0)
    rows, home = max(subject.rows // 2, 4), torch.device("cuda:0")
    model = abreast.parallelize(subject.make(), gpus(2), shares=[1, 1], **subject.options)
    optimizer = subject.optimizer_of(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error", AbreastWarning)
        for step in range(STEPS):
            optimizer.zero_grad()
            (loss := subject.loss_of(model, subject.batch(rows, step, home))).backward()
            optimizer.step()
    assert loss.isfinite(), "the loss is not finite"
    transport = assert_shared(model)
    optimizer.zero_grad()
    del optimizer, loss
    batch = subject.batch(rows, 0, home)
    verdict = abreast.verify(model, lambda model: subject.loss_of(model, batch))
    assert verdict.shared, verdict
    assert not any(each.is_wrong for each in verdict.differences), verdict
    if verdict:
        return f"verified, over {transport}"
    # A deep ResNet amplifies the rounding of bfloat16 too much for any comparison.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    batch = {name: x.double() if x.is_floating_point() else x for name, x in batch.items()}
    batch = {name: x[:8] for name, x in batch.items()}
    verdict = abreast.verify(model.double(), lambda model: subject.loss(model, batch))
    assert verdict, verdict
    return f"verified in float64, since rounding hid the answer, over {transport}"


def run(*names):
    for name in names:
        check(f"the model {name}", _train_and_verify, REAL_MODELS[name])
        gc.collect()
        torch.cuda.empty_cache()
