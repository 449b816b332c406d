"""Options that several commands share. Each can also be set as CLINFER_<OPTION>."""

import gc
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from functools import wraps
from inspect import Parameter, signature
from inspect import Signature as CallSignature
from pathlib import Path
from typing import Annotated, Any

import typer

import clinfer
from clinfer import defaults

_ALL_BACKENDS = ",".join(defaults.BACKENDS)


def option(name: str, help: str, **settings: Any) -> Any:
    return typer.Option(
        f"--{name}", help=help, envvar=f"CLINFER_{name.upper().replace('-', '_')}", **settings
    )


def _selectors(context: typer.Context, given: list[str] | None) -> list[str] | None:
    """Typer splits a variable at spaces, which a device's name may have. Here it is split at semicolons."""
    source = context.get_parameter_source("device")
    is_variable = given and source and source.name == "ENVIRONMENT"
    return [each.strip() for each in os.environ["CLINFER_DEVICE"].split(";")] if is_variable else given


Address = Annotated[str, option("address", "The server's host and port.", metavar="HOST:PORT")]
Backends = Annotated[str, option("backends", "Backends in order of preference.", metavar="LIST")]
Device = Annotated[
    str | None, option("device", "The OpenCL device. By default a GPU, or else a CPU.", metavar="SELECTOR")
]
Devices = Annotated[
    list[str] | None,
    option(
        "device",
        "An OpenCL device; give it again for each other. By default a GPU, or else a CPU.",
        metavar="SELECTOR",
        callback=_selectors,
    ),
]
InputFiles = Annotated[
    list[str] | None,
    typer.Argument(help="Inputs, in .npy or .npz files, or strings as lines of text.", metavar="[NAME=]FILE"),
]
Json = Annotated[bool, option("json", "Print JSON.")]
ModelFile = Annotated[Path, typer.Argument(help="An ONNX or TFLite file.", exists=True, dir_okay=False)]
Portable = Annotated[bool, option("portable", "Use only the plain kernels that any GPU runs.")]
Shapes = Annotated[
    list[str] | None,
    option("shape", "An input's shape, where the model leaves it open.", metavar="NAME=1x3x8"),
]
Signature = Annotated[
    str | None, option("signature", "Which of a TFLite file's signatures to load.", metavar="NAME")
]
Token = Annotated[str | None, option("token", "The bearer token. Prefer the variable: `ps` shows options.")]


@dataclass(frozen=True)
class Remote:
    """For commands that call a server."""

    address: Address = defaults.ADDRESS
    token: Token = None

    def connect(self, **keywords: Any) -> "clinfer.Client":
        # Importing NumPy and gRPC is most of a short command. BLAS threads and collections add a third to it.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        gc.disable()
        try:
            connect = clinfer.connect
        finally:
            gc.freeze()
            gc.enable()
        return connect(self.address, token=self.token, **keywords)


@dataclass(frozen=True)
class Local:
    """For commands that run networks in their own process."""

    device: Devices = None
    backends: Backends = _ALL_BACKENDS
    precision: Annotated[defaults.Precision, option("precision", "The precision of arithmetic.")] = "fp32"
    portable: Portable = False

    def settings(self) -> dict[str, Any]:
        return vars(self) | {"backends": comma_separated(self.backends)}


def flattened(command: Callable[..., None]) -> Callable[..., None]:
    """Typer has no groups of options, so a parameter that is a dataclass is shown to it as its fields."""
    declared = signature(command).parameters
    groups: dict[str, Any] = {n: p.annotation for n, p in declared.items() if is_dataclass(p.annotation)}

    @wraps(command)
    def regrouped(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in fields(group)})
        command(**given)

    flat = [
        member.replace(kind=Parameter.KEYWORD_ONLY)
        for name, parameter in declared.items()
        for member in (signature(groups[name]).parameters.values() if name in groups else [parameter])
    ]
    regrouped.__signature__ = CallSignature(flat)  # type: ignore[attr-defined]
    regrouped.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return regrouped


def comma_separated(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


def named_path(argument: str) -> tuple[str | None, Path]:
    """NAME=PATH or PATH. A path that exists is taken whole, even if it has an equals sign."""
    name, equals, path = argument.partition("=")
    if equals and not Path(argument).exists():
        return name, Path(path).expanduser()  # not every shell expands a tilde there
    return None, Path(argument).expanduser()


def parse_shapes(given: list[str] | None) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for text in given or ():
        match = re.fullmatch(r"(.+)=(\d+(?:[x,]\d+)*)?", text)
        if not match:
            raise typer.BadParameter(f"write NAME=1x3x224x224, got {text!r}", param_hint="--shape")
        shapes[match[1]] = tuple(map(int, re.findall(r"\d+", match[2] or "")))
    return shapes
