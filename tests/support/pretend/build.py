"""Compiles the pretend GPUs' C++ half, once for each version of it and of torch."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import torch

HERE = Path(__file__).parent
COMPILER = os.environ.get("CXX", "c++")


def obstacle():
    """Why there can be no pretend GPUs here, if there cannot."""
    if torch.backends.cuda.is_built():
        return "pretend GPUs need a CPU build of torch"
    return None if shutil.which(COMPILER) else "pretend GPUs need a C++ compiler"


def build(folder=HERE.parents[2] / "build" / "pretend"):
    folder.mkdir(parents=True, exist_ok=True)
    sources = sorted(HERE.glob("*.cpp"))
    text = b"".join(path.read_bytes() for path in (*sources, HERE / "driver.h"))
    library = folder / f"{hashlib.sha256(text).hexdigest()[:16]}-{torch.__version__}.so"
    if not library.exists():
        root, draft = Path(torch.__file__).parent, library.with_suffix(f".{os.getpid()}")
        command = [COMPILER, "-std=c++20", "-shared", "-fPIC", f"-I{root}/include", *sources]
        linking = [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run([*command, *linking, "-o", draft], check=True)
        draft.replace(library)
    return library


def environment(library):
    """Variables under which every Python process, workers included, finds pretend GPUs."""
    variables = {name: value for name, value in os.environ.items() if "CUDA" not in name}
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    path = dict.fromkeys(map(str, [HERE / "boot", *inherited, HERE.parents[2]]))
    return {
        **variables,
        "PRETEND_GPUS": str(library),
        "PYTHONPATH": os.pathsep.join(path),
    }
