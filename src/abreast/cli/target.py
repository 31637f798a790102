"""Checks that Python can run what `abreast run` was given, and suggests what was probably meant."""

import os
import re
from importlib.machinery import PathFinder
from importlib.util import find_spec


class CannotRun(Exception):
    """The script or module is not there, or is not something that Python runs."""


def check_script(script: str, arguments: list[str]) -> None:
    """Raise `CannotRun` unless Python can run this file or folder."""
    name = os.path.basename(script)
    is_python = re.fullmatch(r"i?python[\d.]*", name) and not os.path.isdir(script)
    if is_python:
        rest = " ".join(arguments) or "train.py"
        raise CannotRun(f"`abreast run` takes the place of {name}. Write: abreast run {rest}")
    if name.endswith(".ipynb"):
        raise CannotRun(
            f"{script!r} is a notebook. Add `model = abreast.parallelize(model)` to it and run it "
            f"in Jupyter, or make a script of it with `jupyter nbconvert --to script {script}`."
        )
    if not os.path.exists(script):
        could_be_module = not name.endswith(".py") and all(map(str.isidentifier, script.split(".")))
        hint = "To run a module, put -m before its name." if could_be_module else "Check the path."
        raise CannotRun(f"There is no file {script!r}. {hint}")
    if not os.access(script, os.R_OK):
        raise CannotRun(f"{script!r} cannot be read. Check its permissions.")
    if os.path.isdir(script) and not PathFinder.find_spec("__main__", [os.path.abspath(script)]):
        raise CannotRun(f"{script!r} is a folder with no __main__.py. Name a script inside it.")


def check_module(module: str) -> None:
    """Raise `CannotRun` unless `python -m` can run this module. It imports the parent packages."""
    if os.path.isfile(module) and (module.endswith(".py") or os.sep in module):
        raise CannotRun(f"{module!r} is a file. Leave out -m.")
    spec = None
    try:
        if all(module.split(".")):
            spec = find_spec(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # The parent package exists, and one of its own imports has failed.
    if spec is None:
        raise CannotRun(
            f"There is no module {module!r} in this folder or this environment. Check its name."
        )
    if spec.submodule_search_locations is not None and not find_spec(f"{module}.__main__"):
        raise CannotRun(f"{module!r} is a package with no __main__.py. Name a module inside it.")
