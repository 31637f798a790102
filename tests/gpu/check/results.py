"""The file of results, which every process appends to, and what a case needs to know."""

import os
import traceback
import warnings

PRETEND = "PRETEND_GPUS" in os.environ
FILE_VARIABLE = "CHECK_GPU_RESULTS"


class Skip(Exception):
    """This machine cannot show it."""


def write(text):
    with open(os.environ[FILE_VARIABLE], "a") as file:
        print(text, file=file)


def record(status, name, summary, details=""):
    write(f"- **{status}** {name}: {summary}")
    if details := details.strip():
        write("\n".join(f"  {line}" for line in ["```", *details.splitlines()[-60:], "```"]))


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
