"""How a case records its results, and what it needs to know."""

import os
import traceback
import warnings

PRETEND = "PRETEND_GPUS" in os.environ
FILE_VARIABLE = "CHECK_GPU_RESULTS"


class Skip(Exception):
    """This machine cannot show it."""


def entry(status, name, summary, details=""):
    """Return one item of the file's list."""
    lines = [f"- **{status}** {name}: {summary}"]
    if details := details.strip():
        lines += [f"  {line}" for line in ["```", *details.splitlines()[-60:], "```"]]
    return "\n".join(lines) + "\n"


def record(*parts):
    with open(os.environ[FILE_VARIABLE], "a") as file:
        file.write(entry(*parts))


def check(name, function, *arguments):
    """Record what the function returns or raises, and abreast's warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            status, summary, trace = "ok", function(*arguments), ""
        except Skip as reason:
            status, summary, trace = "skipped", reason, ""
        except Exception as error:
            summary = traceback.format_exception_only(error)[0].splitlines()[0]
            status, trace = "FAILED", traceback.format_exc()
    ours = dict.fromkeys(str(w.message) for w in caught if str(w.message).startswith("abreast"))
    record(status, name, summary, "\n".join([*ours, trace]))


def gpus(most=None):
    """With one GPU, two replicas on it."""
    import torch

    count = torch.cuda.device_count()
    return list(range(count))[:most] if count > 1 else [0, 0]
