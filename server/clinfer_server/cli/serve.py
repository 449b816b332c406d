"""clinfer serve."""

import gc
import logging
import os
import resource
import signal
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from clinfer.errors import Error, InvalidArgumentError
from clinfer_server.cli import logs, options
from clinfer_server.cli.options import MODEL_SUFFIXES, option

if TYPE_CHECKING:
    from clinfer.descriptions import NetworkOptions
    from clinfer_server.runtime import Engine

log = logging.getLogger(__name__)


def serve(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(help="Model files, or folders of them.", exists=True, metavar="PATH"),
    ] = None,
    host: Annotated[str, option("host", "Any but a loopback address needs a token.")] = "127.0.0.1",
    port: Annotated[int, option("port", "For gRPC; 0 takes a free one.", min=0, max=65535)] = 8001,
    metrics_port: Annotated[int, option("metrics-port", "For Prometheus.", min=0, max=65535)] = 8002,
    socket: Annotated[Path | None, option("socket", "The local socket. Clients find it themselves.")] = None,
    socket_group: Annotated[str | None, option("socket-group", "A group that may use the socket.")] = None,
    device: options.Device = None,
    backends: options.Backends = options.DEFAULT_BACKENDS,
    precision: options.Precision = "fp32",
    portable: options.Portable = False,
    max_batch: Annotated[
        int, option("max-batch", "Batch these models' requests up to so many rows.", min=0)
    ] = 0,
    named_shm: Annotated[
        Literal["off", "copy", "map"], option("named-shm", "How local callers may use POSIX segments.")
    ] = "off",
    token: options.Token = None,
    insecure: Annotated[bool, option("insecure", "Listen on any address without a token.")] = False,
    drain_seconds: Annotated[float, option("drain-seconds", "Time to finish requests at exit.", min=0)] = 25,
    log_format: Annotated[logs.LogFormat, option("log-format", "json writes one object a line.")] = "text",
) -> None:
    """Serve models. A network's name is its file's stem."""
    from clinfer.descriptions import NetworkOptions
    from clinfer_server.runtime import Engine, Settings
    from clinfer_server.serving.server import Server
    from clinfer_server.serving.settings import ServerSettings

    logs.configure(log_format)
    models = _find_models(paths or [])
    _prepare_process()
    engine = Engine(
        Settings(
            device=device, backends=options.comma_separated(backends), precision=precision, portable=portable
        )
    )
    settings = ServerSettings(
        host, port, metrics_port, socket, socket_group, token, insecure, named_shm, drain_seconds
    )
    server = Server(engine, settings)
    gc.freeze()  # a collection stops every request, so it should not walk all that was imported
    try:
        with suppress(KeyboardInterrupt):
            for name, path in models.items():
                _load(engine, name, path, NetworkOptions(max_batch=max_batch))
            server.mark_ready()
            log.info(
                "ready: gRPC %s, metrics %s, socket %s",
                server.address,
                server.metrics_url,
                server.socket_path,
            )
            while True:
                signal.pause()
    finally:
        drained = server.drain()
    if not drained:
        log.warning("stopped with requests still running after %g s", drain_seconds)
        os._exit(0)  # a normal exit would wait for their threads
    engine.close()
    log.info("stopped")


def _prepare_process() -> None:
    signal.signal(signal.SIGTERM, _terminate)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # connections and imports each hold descriptors


def _terminate(*_: object) -> None:
    signal.signal(
        signal.SIGTERM, signal.SIG_IGN
    )  # some supervisors send it twice, which must not end the drain
    raise KeyboardInterrupt


def _find_models(paths: Sequence[Path]) -> dict[str, Path]:
    models: dict[str, Path] = {}
    for path in paths:
        files = sorted(f for f in path.iterdir() if f.suffix in MODEL_SUFFIXES) if path.is_dir() else [path]
        if not files:
            raise InvalidArgumentError(f"{path} holds no {' or '.join(MODEL_SUFFIXES)} file")
        for file in files:
            if models.setdefault(file.stem, file).resolve() != file.resolve():
                raise InvalidArgumentError(f"{models[file.stem]} and {file} would have one name; rename one")
    return models


def _load(engine: "Engine", name: str, path: Path, network_options: "NetworkOptions") -> None:
    from clinfer.progress import progress_bar

    log.info("loading %s", path)
    try:
        with progress_bar() as report:
            info = engine.load(
                name, path, network_options, lambda done, total: report("compile", done, total)
            )
    except Error as error:
        raise type(error)(f"cannot load {path}: {error}") from None
    log.info("loaded %r on %s", name, ", ".join(dict.fromkeys(step.backend for step in info.placement)))
