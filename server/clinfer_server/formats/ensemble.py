"""Triton's ensembles: model files whose tensors are joined by name. They load as one network."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from clinfer.descriptions import Shape
from clinfer.errors import InvalidArgumentError
from clinfer.tensor_info import DType, TensorInfo
from clinfer_server.formats.chain import Step, compose, naming_step
from clinfer_server.formats.metadata import Metadata, Model
from clinfer_server.formats.reader import Reader, open_model
from clinfer_server.formats.validation import validated
from clinfer_server.graph import Graph, limits
from clinfer_server.graph.emitter import Emitter
from clinfer_server.graph.structure import Names


@dataclass(frozen=True)
class EnsembleStep:
    """`inputs` and `outputs` are config.pbtxt's maps, from the model's tensors to the ensemble's."""

    name: str
    source: "Path | Ensemble"
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    reshapes: Mapping[str, tuple[Shape, Shape]] = field(default_factory=dict)
    """For some of the model's tensors, the ensemble's shape and the model's. Their -1s pair up in order."""


@dataclass(frozen=True)
class Ensemble:
    """Steps may be in any order. Without `inputs`, they are as the models declare them."""

    steps: tuple[EnsembleStep, ...]
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[str, ...]

    @property
    def paths(self) -> list[Path]:
        """Every model's file, once."""
        groups = ([s.source] if isinstance(s.source, Path) else s.source.paths for s in self.steps)
        return list(dict.fromkeys(path for group in groups for path in group))

    def open(self, scratch: Path | None) -> Reader:
        return partial(self._read_files, {path: open_model(path, scratch) for path in self.paths})

    def _read_files(self, readers: Mapping[Path, Reader], signature: str | None) -> Model:
        if signature:
            raise InvalidArgumentError(f"there is no signature {signature!r}: only TFLite files have them")
        return self._read(readers, {}, 0)

    def _read(self, readers: Mapping[Path, Reader], models: dict[Path, Model], depth: int) -> Model:
        """`models` gathers the files that have been read, so that a model's steps share its weights."""
        limits.check_nesting(depth)
        steps: list[Step] = []
        names = Names(name for step in self.steps for name in (*step.inputs.values(), *step.outputs.values()))
        for step in self.steps:
            with naming_step(step.name):
                if isinstance(step.source, Ensemble):
                    model = step.source._read(readers, models, depth + 1)
                else:
                    model = models[step.source] = models.get(step.source) or readers[step.source](None)
            steps += _with_reshapes(step, model, names)
        return compose(steps, self.outputs, self.inputs)


def _with_reshapes(step: EnsembleStep, model: Model, names: Names) -> Iterator[Step]:
    inputs, outputs = dict(step.inputs), dict(step.outputs)
    aliases = {alias: name for (_, name), alias in model.metadata.aliases.items()}
    for own, (outside, inside) in step.reshapes.items():
        if info := model.graph.tensors.get(aliases.get(own, own)):
            label = f"{step.name}/{own}"
            if name := inputs.get(own):
                inputs[own] = names.fresh(label)
                yield Step(label, _reshape(info.dtype, outside, inside), {"x": name}, {"y": inputs[own]})
            if name := outputs.get(own):
                outputs[own] = names.fresh(label)
                yield Step(label, _reshape(info.dtype, inside, outside), {"x": outputs[own]}, {"y": name})
    yield Step(step.name, model, inputs, outputs)


def _reshape(dtype: DType, old: Shape, new: Shape) -> Model:
    out = Emitter(Names(("x", "y")), "reshape")
    open_sizes = (out.size("x", axis) for axis, size in enumerate(old) if size < 0)
    sizes = [next(open_sizes) if size < 0 else np.array([size], np.int64) for size in new]
    out.emit(
        "Reshape", "x", out.emit("Concat", *sizes, axis=0) if sizes else np.empty(0, np.int64), output="y"
    )
    x = TensorInfo("x", dtype, tuple(None if size < 0 else size for size in old))
    graph = Graph(tuple(out.nodes), ("x",), ("y",), out.constants, {"x": x}, {"": limits.OLDEST_OPSET})
    return Model(validated(graph), Metadata())
