"""OpenCL layers, which make the real driver behave as another would. `layer.h` is their frame."""

import subprocess
from pathlib import Path

FOLDER = Path(__file__).parent


def compiled(source, folder):
    """The path of a shared library, for OPENCL_LAYERS. `source` is a file here, or an absolute path."""
    library = folder / Path(source).with_suffix(".so").name
    subprocess.run(["cc", "-shared", "-fPIC", "-I", FOLDER, "-o", library, FOLDER / source], check=True)
    return str(library)
