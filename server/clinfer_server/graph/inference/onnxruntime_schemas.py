"""Reads the type signatures of ONNX Runtime's operators, and the size of its blocks of channels.

This file is also a script, run in a subprocess so that the server never imports the library.
"""

import json
import logging
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

log = logging.getLogger(__name__)


class Signature(NamedTuple):
    """An operator's formal parameters: each has a type such as "tensor(float)", or a variable such as "T"."""

    inputs: Sequence[str]
    outputs: Sequence[str]


def signature_of(schema: Any) -> Signature:
    """Takes a schema of ONNX's or of ONNX Runtime's, which name the type attribute differently."""
    choices = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}

    def type_of(parameter: Any) -> str:
        name: str = getattr(parameter, "type_str", None) or parameter.typeStr
        return str(choices[name][0]) if len(choices.get(name, ())) == 1 else name

    return Signature(list(map(type_of, schema.inputs)), list(map(type_of, schema.outputs)))


@cache
def onnxruntime_signatures() -> Mapping[tuple[str, str], Signature]:
    """By domain and operator."""
    return {(domain, op): Signature(*types) for domain, op, types in _ask("schemas") or ()}


@cache
def onnxruntime_block_size() -> int:
    """The channels in a block of its NCHWc layout, or 0. That follows the processor, and no file says it."""
    return int(_ask("block size") or 0)


def _ask(question: str) -> Any:
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", __file__, question]
    try:
        return json.loads(subprocess.check_output(command, env=environment, stdin=subprocess.DEVNULL))
    except (OSError, subprocess.CalledProcessError) as error:
        log.warning("cannot read ONNX Runtime's %s, so fewer nodes may run on OpenCL: %s", question, error)
        return None


def _schemas() -> list[tuple[str, str, Signature]]:
    import onnxruntime

    schemas = onnxruntime.capi.onnxruntime_pybind11_state.get_all_operator_schema()
    # The oldest version comes last, and wins: it is the one for opsets in which ONNX lacks the operator.
    schemas.sort(key=lambda schema: -schema.since_version)
    return [(schema.domain, schema.name, signature_of(schema)) for schema in schemas]


def _block_size() -> int:
    """Four channels are padded to one block."""
    import numpy as np
    import onnx.parser
    import onnxruntime

    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 13, "com.microsoft.nchwc": 1]>
        probe (float[1,4,1,1] x) => (float[] y) { y = com.microsoft.nchwc.ReorderInput(x) }"""
    )
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return int(session.run(None, {"x": np.zeros((1, 4, 1, 1), np.float32)})[0].size)


if __name__ == "__main__":
    json.dump({"schemas": _schemas, "block size": _block_size}[sys.argv[1]](), sys.stdout)
