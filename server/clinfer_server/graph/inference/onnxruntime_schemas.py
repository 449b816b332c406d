"""Reads the type signatures of ONNX Runtime's operators.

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
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        listing = subprocess.check_output(
            [sys.executable, "-P", __file__], env=environment, stdin=subprocess.DEVNULL
        )
    except (OSError, subprocess.CalledProcessError) as error:
        log.warning("cannot read ONNX Runtime's schemas, so fewer nodes may run on OpenCL: %s", error)
        return {}
    return {(domain, op): Signature(*types) for domain, op, types in json.loads(listing)}


if __name__ == "__main__":
    import onnxruntime

    schemas = onnxruntime.capi.onnxruntime_pybind11_state.get_all_operator_schema()
    # The oldest version comes last, and wins: it is the one for opsets in which ONNX lacks the operator.
    schemas.sort(key=lambda schema: -schema.since_version)
    json.dump([(schema.domain, schema.name, signature_of(schema)) for schema in schemas], sys.stdout)
