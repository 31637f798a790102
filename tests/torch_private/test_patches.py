"""The registry lists every patch, and nothing that does not exist."""

import importlib.util
import json
import pkgutil
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest

from abreast.integrations import accelerate, lightning, transformers, trl
from abreast.torch_private.patches import LIBRARY_PATCHES, PYTHON_PATCHES, TORCH_PATCHES, Lasts


def targets(patches):
    return {target for patch in patches for target in patch.targets}


def test_torch_changes_only_as_listed():
    script = Path(__file__).with_name("changes_to_torch.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert "imported" not in found
    assert "torch:from_numpy" in found["inside"]
    assert {*found["inside"]} <= targets(TORCH_PATCHES + PYTHON_PATCHES)
    assert "torch.nn:Module.__reduce_ex__" in found["after"]
    assert {*found["after"]} <= targets(x for x in TORCH_PATCHES if x.lasts is Lasts.PROCESS)


@pytest.mark.parametrize("target", sorted(targets(TORCH_PATCHES + PYTHON_PATCHES)))
def test_each_target_exists(target):
    pkgutil.resolve_name(target)


def test_each_patch_names_a_module_of_ours():
    for patch in TORCH_PATCHES + PYTHON_PATCHES + LIBRARY_PATCHES:
        assert importlib.util.find_spec(f"abreast.{patch.made_by}"), patch


@pytest.mark.parametrize("library", [accelerate, lightning, transformers, trl])
def test_an_integration_patches_what_is_listed(library, monkeypatch):
    patched = set()

    def record(module, owner, methods, wrapper):
        patched.update(f"{module.__name__}:{owner}.{method}" for method in methods)

    monkeypatch.setattr(library, "wrap_methods", record)
    monkeypatch.setattr(lightning, "on_parallelize", lambda observer: None)
    for name, patch in library.PATCHES.items():
        module = ModuleType(name)
        module.create_model_from_path = lambda: None
        before = dict(vars(module))
        monkeypatch.setitem(sys.modules, name, module)
        patch(module)
        patched |= {f"{name}:{key}" for key, x in vars(module).items() if x is not before.get(key)}
    made_by = library.__name__.removeprefix("abreast.")
    assert patched == targets(x for x in LIBRARY_PATCHES if x.made_by == made_by)
