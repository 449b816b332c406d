"""Options that several commands share. Each can also be set as CLINFER_<OPTION>."""

import re
from typing import Annotated, Any, Literal

import typer

DEFAULT_ADDRESS = "127.0.0.1:8001"
DEFAULT_BACKENDS = "opencl,cpu,reference"
MODEL_SUFFIXES = (".onnx", ".tflite")


def option(name: str, help: str, **settings: Any) -> Any:
    return typer.Option(
        f"--{name}", help=help, envvar=f"CLINFER_{name.upper().replace('-', '_')}", **settings
    )


def comma_separated(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


def parse_shapes(given: list[str] | None) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for text in given or ():
        match = re.fullmatch(r"(.+)=(\d+(?:[x,]\d+)*)?", text)
        if not match:
            raise typer.BadParameter(f"write NAME=1x3x224x224, got {text!r}", param_hint="--shape")
        shapes[match[1]] = tuple(map(int, re.findall(r"\d+", match[2] or "")))
    return shapes


Address = Annotated[str, option("address", "The server's host and port.", metavar="HOST:PORT")]
Backends = Annotated[str, option("backends", "Backends in order of preference.", metavar="LIST")]
Device = Annotated[
    str | None, option("device", "The OpenCL device. By default a GPU, or else a CPU.", metavar="SELECTOR")
]
Json = Annotated[bool, option("json", "Print JSON.")]
Portable = Annotated[bool, option("portable", "Use only the plain kernels that any GPU runs.")]
Precision = Annotated[Literal["fp32", "fp16"], option("precision", "The precision of arithmetic.")]
Shapes = Annotated[
    list[str] | None,
    option("shape", "An input's shape, where the model leaves it open.", metavar="NAME=1x3x8"),
]
Token = Annotated[str | None, option("token", "The bearer token. Prefer the variable: `ps` shows options.")]
