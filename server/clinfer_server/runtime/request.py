"""A checked request, on its way through the scheduler to a pipeline."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from clinfer.errors import InvalidArgumentError
from clinfer.tensor_info import Array
from clinfer_server.runtime.imports import ImportTable
from clinfer_server.runtime.signature import Ports
from clinfer_server.runtime.windows import Attachment, Window

Operand = Array | Window | str
"""An array, shared memory to import for this call, or the id of an import."""

Value = Array | Attachment
Target = Attachment | Window


@dataclass(slots=True)
class Request:
    values: dict[str, Value]
    """The inputs. Arrays are C-contiguous and native, and attachments are mapped."""
    targets: dict[str, Target]
    """Where outputs go. A window is room for an output whose shape is not known yet."""
    hot: bool = False
    """Whether the same shapes are sure to come again."""
    deadline: float | None = None

    def arrays(self) -> dict[str, Array]:
        return {name: v.array if isinstance(v, Attachment) else v for name, v in self.values.items()}

    def deliver(self, name: str, result: Array) -> Array:
        """Copy a result to its target, if it has one."""
        target = self.targets.get(name)
        return result if target is None else target.fit(name, result.shape).checked().write(result)

    def overlaps(self) -> dict[str, list[str]]:
        """For each output that shares memory with inputs, their names. Raises if two outputs do."""
        found: dict[str, list[str]] = {}
        for name, target in self.targets.items():
            file, start, end = target.extent
            for other, second in self.targets.items():
                if other is name:
                    break
                if (e := second.extent)[0] == file and e[1] < end and start < e[2]:
                    raise InvalidArgumentError(
                        f"outputs {other!r} and {name!r} overlap; give each its own memory"
                    )
            for other, value in self.values.items():
                if isinstance(value, Attachment):
                    shared = (e := value.extent)[0] == file and e[1] < end and start < e[2]
                else:
                    shared = isinstance(target, Attachment) and target.mapped
                    shared = shared and np.may_share_memory(value, target.array)  # type: ignore[union-attr]
                if shared:
                    found.setdefault(name, []).append(other)
        return found


def check_request(
    ports: tuple[Ports, Ports],
    imports: ImportTable,
    inputs: Mapping[str, Operand],
    outputs: Mapping[str, Window | str | None] | None,
) -> Request:
    input_ports, output_ports = ports
    request = Request({}, {})
    value: Value
    for name, given in inputs.items():
        port = input_ports[name]
        if isinstance(given, str):
            value = imports.find(given, port.binding)
            request.hot = True
        elif isinstance(given, Window):
            value = given.attach()
        elif given.dtype.isnative and given.flags.c_contiguous:
            value = given
        else:
            value = given.astype(given.dtype.newbyteorder("="), order="C")
        if value.dtype is not port.dtype or value.shape != port.last_shape:
            port.check(value.dtype, value.shape)
        if isinstance(value, Attachment) and value.segment:
            value = value.checked() if value.mapped else value.read()
        request.values[name] = value
    if len(inputs) != len(input_ports):
        input_ports.require_all(inputs)

    target: Target
    for name, wanted in outputs.items() if outputs else ():
        port = output_ports[name]
        if wanted is None:
            continue
        if isinstance(wanted, str):
            target = imports.find(wanted, port.binding)
        else:
            target = wanted if wanted.shape is None else wanted.attach()
        if target.dtype is not port.dtype or target.shape != port.last_shape:
            port.check(target.dtype, target.shape)
        request.targets[name] = target
    return request
