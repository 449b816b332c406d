"""The command `clinfer serve`."""

import ctypes
import logging
import os
import resource
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import typer

from clinfer import defaults
from clinfer_server.cli import logs, options
from clinfer_server.cli.options import option

log = logging.getLogger(__name__)

_MALLOC_ARENAS = -8
"""glibc's M_ARENA_MAX."""
_SIGNAL_CHECK_SECONDS = 0.1
"""Any thread may take a signal, but only the main one runs its handler, and nothing wakes it for that."""


def serve(
    models: Annotated[
        list[str] | None,
        typer.Argument(
            help="Model files, folders of them, or Triton repositories. NAME=PATH names a network.",
            metavar="PATH",
        ),
    ] = None,
    config: Annotated[
        Path | None,
        option("config", "A TOML file of settings for each network.", exists=True, dir_okay=False),
    ] = None,
    watch: Annotated[bool, option("watch", "Load, reload and unload models as their files change.")] = False,
    host: Annotated[str, option("host", "Any but a loopback address needs a token.")] = defaults.HOST,
    port: Annotated[int, option("port", "For gRPC; 0 takes a free one.", min=0, max=65535)] = defaults.PORT,
    http_port: Annotated[
        int | None, option("http-port", "Serve HTTP too, on this port.", min=0, max=65535)
    ] = None,
    metrics_port: Annotated[
        int, option("metrics-port", "For Prometheus.", min=0, max=65535)
    ] = defaults.METRICS_PORT,
    workers: Annotated[
        int | None,
        option(
            "workers",
            "Processes that answer gRPC and HTTP; 0 uses the engine's. By default some, on a GPU.",
            min=0,
            max=64,
        ),
    ] = None,
    socket: Annotated[Path | None, option("socket", "The local socket. Clients find it themselves.")] = None,
    socket_group: Annotated[str | None, option("socket-group", "A group that may use the socket.")] = None,
    max_batch: Annotated[
        int | None, option("max-batch", "The most rows in a batch; 0 is off. By default, what gains.", min=0)
    ] = None,
    max_request_memory: Annotated[
        int | None, option("max-request-memory", "In MiB, for all inline requests in flight.", min=1)
    ] = None,
    max_device_memory: Annotated[
        int | None, option("max-device-memory", "In MiB, for all networks together.", min=1)
    ] = None,
    max_worker_memory: Annotated[
        int | None, option("max-worker-memory", "In MiB, for each network on cpu or reference.", min=1)
    ] = None,
    max_run_seconds: Annotated[
        float,
        option(
            "max-run-seconds",
            "A device is lost if a run takes this much longer than its size explains.",
            min=0.1,
        ),
    ] = defaults.MAX_RUN_SECONDS,
    named_shm: Annotated[
        Literal["off", "copy", "map"], option("named-shm", "How local callers may use POSIX segments.")
    ] = "off",
    token: options.Token = None,
    admin_token: Annotated[
        str | None, option("admin-token", "If set, only this token may load and unload networks.")
    ] = None,
    tls_cert: Annotated[Path | None, option("tls-cert", "Serve TLS with this PEM certificate chain.")] = None,
    tls_key: Annotated[Path | None, option("tls-key", "The certificate's private key.")] = None,
    tls_client_ca: Annotated[
        Path | None, option("tls-client-ca", "Admit only callers with a certificate from this authority.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, option("allow-origin", "Web pages of this origin may call HTTP.", metavar="ORIGIN")
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        option("allow-host", "HTTP answers to this name, besides localhost.", metavar="NAME"),
    ] = None,
    insecure: Annotated[bool, option("insecure", "Listen on any address without a token.")] = False,
    drain_seconds: Annotated[
        float, option("drain-seconds", "Time to finish requests at exit.", min=0)
    ] = defaults.DRAIN_SECONDS,
    otlp_endpoint: Annotated[
        str | None, option("otlp-endpoint", "Send traces to this OpenTelemetry collector.", metavar="URL")
    ] = None,
    log_format: Annotated[logs.LogFormat, option("log-format", "json writes one object a line.")] = "text",
    *,
    local: options.Local,
) -> None:
    """Serve models. A network's name is its file's stem, or its folder's in Triton's layout."""
    from clinfer_server.backends.cgroups import usable_cores
    from clinfer_server.runtime import Engine, Settings
    from clinfer_server.serving.front_end.count import default_count
    from clinfer_server.serving.garbage_collection import collect_seldom
    from clinfer_server.serving.server import Server
    from clinfer_server.serving.settings import ServerSettings

    paths, named = _sort_out(models or [])
    logs.configure(log_format)
    _prepare_process()
    engine = Engine(
        Settings(
            **local.settings(),
            max_device_bytes=max_device_memory and max_device_memory << 20,
            max_worker_bytes=max_worker_memory and max_worker_memory << 20,
            max_request_bytes=max_request_memory and max_request_memory << 20,
            max_run_seconds=max_run_seconds,
        )
    )
    for device in engine.devices:
        log.info("the OpenCL device is %s (%s)", device.name, device.kind)
    if workers is None:
        workers = default_count(usable_cores(), engine.device.kind if engine.device else None)
    settings = ServerSettings(
        host=host,
        port=port,
        metrics_port=metrics_port,
        http_port=http_port,
        allowed_hosts=allow_host or (),
        allowed_origins=allow_origin or (),
        workers=workers,
        socket=socket,
        socket_group=socket_group,
        token=token,
        insecure=insecure,
        named_shm=named_shm,
        drain_seconds=drain_seconds,
        paths=paths,
        named=named,
        config=config,
        max_batch=max_batch,
        admin_token=admin_token,
        otlp_endpoint=otlp_endpoint,
        tls_cert=tls_cert,
        tls_key=tls_key,
        tls_client_ca=tls_client_ca,
    )
    server = Server(engine, settings)
    collect_seldom()
    try:
        with suppress(KeyboardInterrupt):
            if watch:
                server.watcher.start()
            else:
                server.repository.load_all()
            server.mark_ready()
            if server.http_url:
                log.info("HTTP is at %s", server.http_url)
            log.info(
                "ready: gRPC %s, metrics %s, socket %s",
                server.address,
                server.metrics_url,
                server.socket_path,
            )
            while not engine.device_lost.wait(_SIGNAL_CHECK_SECONDS):
                pass
    finally:
        drained = server.drain()
    if engine.device_lost.is_set():
        log.error("stopped: the OpenCL device was lost, and only a new process can open it again")
        os._exit(1)  # a driver in that state may hang while its objects are released
    if not drained:
        log.warning("stopped with requests still running after %g s", drain_seconds)
        os._exit(0)  # a normal exit would wait for their threads
    if any(device.is_lost for device in engine.devices):
        log.info("stopped")
        os._exit(0)  # the lost device's driver may hang
    engine.close()
    log.info("stopped")


def _sort_out(arguments: list[str]) -> tuple[list[Path], dict[str, Path]]:
    paths: list[Path] = []
    named: dict[str, Path] = {}
    for name, path in map(options.named_path, arguments):
        if not path.exists():
            raise typer.BadParameter(f"{path} does not exist", param_hint="PATH")
        if name is None:
            paths.append(path)
        elif named.setdefault(name, path) != path:
            raise typer.BadParameter(f"the name {name!r} must go with one model", param_hint="PATH")
    return paths, named


def _prepare_process() -> None:
    signal.signal(signal.SIGTERM, _terminate)
    sys.setswitchinterval(0.0005)  # how long a load may keep a request's thread waiting, each time it wakes
    if set_malloc_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_malloc_option(_MALLOC_ARENAS, 1)  # glibc cannot give back the top of any heap but its first
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # each connection and named segment holds one


def _terminate(*_: object) -> None:
    # Some supervisors send it twice, which must not end the drain.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise KeyboardInterrupt
