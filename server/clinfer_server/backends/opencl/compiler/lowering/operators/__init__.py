"""ONNX's operators in terms of the IR, one family to a module. Importing a module fills the table."""

import importlib
import pkgutil

from clinfer_server.backends.opencl.compiler.lowering.operators.table import OPERATORS

__all__ = ["OPERATORS"]

for _family in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_family.name)
