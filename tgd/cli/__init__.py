"""The `tgd` command. Each subcommand imports what it needs when it runs, so that the others don't pay for it.

To add one, write a function whose parameters are its flags in a file of this folder, and list the function below.
"""

import atexit
import gc
import io
import sys
import warnings
from typing import Annotated

import typer

import tgd
from tgd.cli.admission import add, forget, invite, revoke
from tgd.cli.api import api
from tgd.cli.bench import bench
from tgd.cli.chat import chat
from tgd.cli.detached import start_detached, stop_detached
from tgd.cli.doctor import doctor
from tgd.cli.generate import generate
from tgd.cli.plan import plan
from tgd.cli.remote import down, up
from tgd.cli.run import run
from tgd.cli.serve import serve
from tgd.cli.status import status, top
from tgd.cli.viz import viz
from tgd.runtime.keys.tokens import redacted

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for _command in (
    chat,
    api,
    generate,
    plan,
    run,
    serve,
    invite,
    revoke,
    add,
    forget,
    up,
    down,
    status,
    top,
    doctor,
    bench,
    viz,
):
    app.command()(_command)
app.command(hidden=True)(start_detached)
app.command(hidden=True)(stop_detached)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"tgd {tgd.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Use the accelerators of several machines from one program."""


def main() -> None:
    """A user's mistake ends in a plain line or two, not in a traceback."""
    atexit.register(gc.freeze)  # commands close what they open, and a last search for cycles can take 0.3 s
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    warnings.formatwarning = lambda message, *_, **__: f"tgd: {message}\n"
    try:
        sys.exit(app(prog_name="tgd", standalone_mode=False))
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(130)
    except typer.TyperException as error:
        message = redacted(error.format_message())
        hint = "\nAn argument that starts with a dash goes last, after `--`." * message.startswith("No such option")
        print(message if len(sys.argv) == 1 else f"tgd: {message}{hint}", file=sys.stderr)
        sys.exit(2)
    except (tgd.Error, ValueError, OSError) as error:
        sys.exit(f"tgd: {error}")
