"""The `clinfer` command. A command imports what it needs when it runs, so that --help is quick."""

import atexit
import gc
import io
import logging
import os
import sys
from collections.abc import Callable, Iterable
from typing import Annotated

import typer

import clinfer
from clinfer.errors import Error
from clinfer_server.cli.bench import bench
from clinfer_server.cli.demo import demo
from clinfer_server.cli.devices import devices
from clinfer_server.cli.health import health
from clinfer_server.cli.inspect import inspect
from clinfer_server.cli.networks import list_networks, load, reload, unload
from clinfer_server.cli.options import flattened
from clinfer_server.cli.run import profile, run
from clinfer_server.cli.serve import serve
from clinfer_server.cli.tune import tune

_COMMANDS: dict[str, Callable[..., None]] = {
    each.__name__: each
    for each in (serve, demo, devices, inspect, run, profile, bench, tune, health, load, reload, unload)
} | {"list": list_networks}


def _options(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    if version:
        print(f"clinfer {clinfer.__version__}")
        raise typer.Exit


def _make_app(names: Iterable[str]) -> typer.Typer:
    made = typer.Typer(
        help="An inference server for any OpenCL device, with zero-copy shared memory.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # importing Rich would double the time of --help
        context_settings={"help_option_names": ["-h", "--help"]},
        result_callback=lambda *_, **__: sys.stdout.flush(),  # here, Typer is quiet about a closed pipe
    )
    made.callback(invoke_without_command=True)(_options)
    for name in names:
        made.command(name)(flattened(_COMMANDS[name]))
    return made


app = _make_app(_COMMANDS)


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its log repeats, less clearly, what is reported here
    atexit.register(gc.freeze)  # collecting the modules at exit would be a fifth of a short command
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model's text need not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # Typer builds every option of every command that it is given.
        _make_app(_COMMANDS.keys() & sys.argv[1:2] or _COMMANDS)(prog_name="clinfer")
    except (Error, OSError) as error:
        logging.getLogger(__name__).error("error: %s", error)  # in the server's log format, if there is one
        sys.exit(1)
