"""python -m tests.docs.run_page PAGE ADDRESS: runs a page's Python in order, and checks what it prints."""

import doctest
import io
import re
import sys
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np

import clinfer
from clinfer.defaults import ADDRESS
from tests.docs.pages import blocks, is_excerpt


def readme_names(client):
    """What a fragment may take for granted."""
    net, image = client.network("resnet50"), np.zeros((1, 3, 224, 224), np.float32)
    given = {"client": client, "net": net, "image": image, "io": net.bind({"pixel_values": image.shape})}
    return given | {"np": np, "clinfer": clinfer, "Path": Path}


def run(page, address, client):
    names, printed = {}, None
    for block in blocks(page, "python", "pycon", "text"):
        is_whole_program = re.search(r"^import (clinfer|numpy)", block.text, re.MULTILINE)
        names = {} if is_whole_program else names or readme_names(client)
        if block.language == "python" and not is_excerpt(block):
            source = "\n" * block.line + block.text.replace(ADDRESS, address)
            with redirect_stdout(io.StringIO()) as output:
                exec(compile(source, page, "exec"), names)
            printed, follows = output.getvalue(), block.line + block.text.count("\n") + 3
        elif block.language == "pycon":
            session = doctest.DocTestParser().get_doctest(block.text, names, page.name, page, block.line)
            assert not doctest.DocTestRunner().run(session).failed
        elif block.language == "text" and printed is not None and block.line == follows:
            assert printed == block.text, f"line {block.line}: it prints\n{printed}"


if __name__ == "__main__":
    with clinfer.connect(sys.argv[2]) as connected:
        run(Path(sys.argv[1]), sys.argv[2], connected)
