"""A compiler for the targets that this machine cannot run."""

import os
import re
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def clang():
    """Debian's PoCL brings a clang, whose name has a version."""
    programs = (path for folder in os.get_exec_path() for path in sorted(Path(folder).glob("clang*")))
    found = next((path for path in programs if re.fullmatch(r"clang(-\d+)?", path.name)), None)
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("clang is not installed")
    return found
