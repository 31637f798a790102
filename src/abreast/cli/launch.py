"""Starts a script or a module in this process, the way `python` starts it."""

import builtins
import os
import runpy
import sys
import types
from importlib.abc import InspectLoader
from importlib.machinery import PathFinder, SourceFileLoader
from importlib.util import module_from_spec
from typing import cast

from abreast.cli.target import check_module


def run_script(script: str, arguments: list[str]) -> None:
    """Run a file, a folder or a zip file as `python script` does."""
    sys.argv = [script, *arguments]
    path = os.path.abspath(script)
    if spec := PathFinder.find_spec("__main__", [path]):  # A folder or a zip file.
        _search_first(path)
        main = module_from_spec(spec)
        code = cast(InspectLoader, spec.loader).get_code("__main__")
    else:
        _search_first(os.path.dirname(os.path.realpath(path)))
        loader = SourceFileLoader("__main__", path)
        main = types.ModuleType("__main__")
        vars(main).update(__file__=path, __loader__=loader, __cached__=None)
        code = compile(loader.get_data(path), path, "exec", dont_inherit=True)
    # runpy would take __main__ away again before the script's threads and exit handlers are done.
    sys.modules["__main__"] = main
    vars(main)["__builtins__"] = builtins
    exec(cast(types.CodeType, code), vars(main))


def run_module(module: str, arguments: list[str]) -> None:
    """Run a module as `python -m module` does."""
    sys.argv = ["-m", *arguments]
    _search_first(os.getcwd())
    check_module(module)
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def show_uncaught(error: BaseException) -> None:
    """Print a traceback that begins in the user's code."""
    traceback = error.__traceback__
    while traceback and _is_launcher(traceback.tb_frame):
        traceback = traceback.tb_next
    sys.excepthook(type(error), error.with_traceback(traceback), traceback)


def _is_launcher(frame: types.FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith(("abreast.cli.", "runpy", "importlib"))


def _search_first(folder: str) -> None:
    """Put a folder first on the import path, as `python` does for a script."""
    # Python put the folder of the `abreast` command first, unless told not to (-P).
    if not sys.flags.safe_path:
        sys.path[0] = folder
