"""Shapes whose sizes are drawn from ranges and lists, as in `--shape ids=1x8-256` or `1x32/64/128`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from random import Random
from typing import TypeAlias

import typer

from clinfer.descriptions import Shape
from clinfer.tensor_info import TensorInfo

Size: TypeAlias = int | tuple[range, ...]
"""One size, or the items of a list. Each item is drawn as often, and so is each size within it."""
MixedShapes: TypeAlias = Mapping[str, tuple[Size, ...]]

_NUMBER = r"\d{1,18}"


def parse_mixed_shapes(given: Sequence[str] | None) -> MixedShapes:
    shapes = {}
    for text in given or ():
        name, _, sizes = text.rpartition("=")
        try:
            if not name:
                raise ValueError(text)
            shapes[name] = tuple(map(_parse_size, re.split("[x,]", sizes))) if sizes else ()
        except ValueError:
            raise typer.BadParameter(
                f"write NAME=1x3x224x224, with 8-256 for a range of sizes or 32/64 for a list; got {text!r}",
                param_hint="--shape",
            ) from None
    return shapes


def is_mixed(shapes: MixedShapes) -> bool:
    return not all(isinstance(size, int) for shape in shapes.values() for size in shape)


def draw_shapes(inputs: Sequence[TensorInfo], shapes: MixedShapes, seed: int) -> Iterator[dict[str, Shape]]:
    """One request's shapes after another.

    Sizes that are written alike are drawn once if the model gives them one name, or no name and one axis.
    """
    names = {(t.name, axis): s for t in inputs for axis, s in enumerate(t.shape or ()) if isinstance(s, str)}
    keys = {
        tensor: [(names.get((tensor, axis), axis), size) for axis, size in enumerate(shape)]
        for tensor, shape in shapes.items()
    }
    random = Random(seed)
    while True:
        drawn = {key: _draw(key[1], random) for own in keys.values() for key in own}
        yield {tensor: tuple(drawn[key] for key in own) for tensor, own in keys.items()}


def _draw(size: Size, random: Random) -> int:
    return size if isinstance(size, int) else random.choice(random.choice(size))


def _parse_size(text: str) -> Size:
    items = []
    for item in text.split("/"):
        match = re.fullmatch(rf"({_NUMBER})(?:-({_NUMBER}))?", item)
        if not match or not (sizes := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise ValueError(item)
        items.append(sizes)
    return items[0][0] if len(items) == len(items[0]) == 1 else tuple(items)
