"""The `abreast` command."""

from importlib.metadata import version
from typing import Annotated

import typer

from abreast.cli.command import CheckedCommand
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
app.command(cls=CheckedCommand)(demo)
# Everything after the script's name belongs to the script.
app.command(cls=CheckedCommand, context_settings={"allow_interspersed_args": False})(run)
app.command(cls=CheckedCommand)(doctor)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"abreast {version('abreast')}")
        raise typer.Exit


@app.callback()
def _options(
    show_version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    # Calling `app` itself would install typer's excepthook over a script that `run` starts.
    typer.main.get_command(app)(prog_name="abreast")
