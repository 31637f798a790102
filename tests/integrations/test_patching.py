import subprocess
import sys
from types import ModuleType

from abreast.integrations.patching import wrap_methods

SCRIPT = """
import sys
import early
import abreast
from abreast.integrations.patching import when_imported, wrap_methods

theirs = {"accelerate", "lightning", "peft", "pytorch_lightning", "transformers", "trl"}
assert not theirs & set(sys.modules), theirs & set(sys.modules)

def patch(module):
    wrap_methods(module, "Trainer", ["fit", "renamed"], lambda fit, self, x: fit(self, x) + 1)

when_imported("early", patch)
when_imported("late", patch)
assert "late" not in sys.modules
import late
assert early.Trainer().fit(1) == late.Trainer().fit(x=1) == 2
assert type(late.__loader__) is type(late.__spec__.loader) is type(early.__loader__)
"""


def test_libraries_are_patched_in_either_order_and_never_imported(tmp_path):
    for name in ("early.py", "late.py"):
        (tmp_path / name).write_text("class Trainer:\n    def fit(self, x):\n        return x")
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_release_that_lacks_the_class_is_left_alone():
    library = ModuleType("library")
    wrap_methods(library, "Renamed", ["__init__"], print)
    assert not hasattr(library, "Renamed")
