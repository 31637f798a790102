"""The `abreast` command."""

import typer

from abreast.cli.demo import demo
from abreast.cli.doctor import doctor
from abreast.cli.run import run

app = typer.Typer(
    help="Train a PyTorch model on several devices, and get the same numbers as on one.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(demo)
# Everything after the script's name belongs to the script.
app.command(context_settings={"allow_interspersed_args": False})(run)
app.command()(doctor)


def main() -> None:
    # Calling `app` itself would install typer's excepthook over a script that `run` starts.
    typer.main.get_command(app)(prog_name="abreast")
