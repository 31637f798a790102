import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import abreast

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(monkeypatch, capsys):
    """Runs an example in this process, in float64 so that rounding cannot hide a difference."""
    monkeypatch.syspath_prepend(EXAMPLES)
    models = []

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        model = runpy.run_path(str(EXAMPLES / name), run_name="__main__")["model"]
        models.append(model)
        return SimpleNamespace(model=model, output=capsys.readouterr().out)

    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    yield run
    torch.set_default_dtype(dtype)
    for model in models:
        abreast.release(model)
