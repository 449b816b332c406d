"""The `clinfer` command. A command imports what it needs when it runs, so that --help is quick."""

import os
import sys

import typer

from clinfer.errors import Error
from clinfer_server.cli.bench import bench
from clinfer_server.cli.serve import serve

app = typer.Typer(
    help="An inference server for any OpenCL device, with zero-copy shared memory.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (serve, bench):
    app.command()(command)


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its log repeats, less clearly, what is reported here
    try:
        app(prog_name="clinfer")
    except Error as error:
        sys.exit(f"error: {error}")
