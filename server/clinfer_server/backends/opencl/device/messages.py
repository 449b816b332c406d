"""What a driver or a compiler prints, made fit for an error that a caller may see."""

import re

_LONGEST = 1500
_FOLDERS = re.compile(r"(?<![\w)\]*/])(?:~|\.\.?)?(?:/[^\s/:'\"*]+)+/")


def without_folders(text: str) -> str:
    """Only the last part of each path is left."""
    return _FOLDERS.sub("", text)


def excerpt(text: str) -> str:
    """Its distinct lines, as one. Errors come first, since the end is cut off."""
    lines = dict.fromkeys(" ".join(line.split()) for line in without_folders(text).splitlines())
    ordered = sorted(lines, key=lambda line: "error" not in line.lower())
    joined = " | ".join(line for line in ordered if any(map(str.isalnum, line)))
    printable = "".join(filter(str.isprintable, joined))
    return printable if len(printable) <= _LONGEST else f"{printable[:_LONGEST]} ..."
