"""Expands the fused operators that ONNX Runtime's tools write into ONNX's own, which every pass knows.

There is one family of operators to a module. Importing a module fills the table.
"""

import importlib
import pkgutil

from clinfer_server.passes.expansion.rewrite import expand

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["expand"]
