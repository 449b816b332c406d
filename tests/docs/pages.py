"""The manual's pages, and the fenced blocks in them."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "examples/README.md"])
FENCE = re.compile(r"^```(\w*)\n(.*?)^```\n", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    language: str
    text: str
    line: int
    """How many lines of the page come before its text."""


def blocks(page, *languages):
    text = page.read_text()
    found = (Block(*match.groups(), text.count("\n", 0, match.start(2))) for match in FENCE.finditer(text))
    return [block for block in found if block.language in languages]


def pages_with(*languages):
    return [page for page in PAGES if blocks(page, *languages)]


def name_of(page):
    return str(page.relative_to(ROOT))


def is_excerpt(block):
    """It shows clinfer's own source, and is compared with that instead of being run."""
    return block.text.startswith(("@", "def "))
