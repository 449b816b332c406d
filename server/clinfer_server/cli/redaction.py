"""Removing what is private from text that a driver wrote, before a user sends it to someone else."""

import getpass
import os
import re
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_HIDDEN = "<private>"
_SECRET_NAME = re.compile("TOKEN|SECRET|PASS|KEY|CREDENTIAL|AUTH")
_SHORTEST_SECRET = 4
_PATH = r"(?<![\w)\]*/])(?!/dev/|/etc/OpenCL/)(?:~|\.\.?)?/[^\s:'\"]+"


def redactor() -> Callable[[str], str]:
    """It hides paths but those of devices and drivers, the names of the host and the user, and secrets."""
    names = {socket.gethostname(), socket.gethostname().partition(".")[0]}
    with suppress(KeyError, OSError):  # a container's user may have no name
        names.add(getpass.getuser())
    with suppress(RuntimeError):
        names.add(Path.home().name)
    secrets = {
        value
        for name, value in os.environ.items()
        if _SECRET_NAME.search(name.upper()) and len(value) >= _SHORTEST_SECRET
    }
    patterns = [
        *map(re.escape, sorted(secrets, key=len, reverse=True)),
        _PATH,
        *(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])" for name in sorted(names - {""}, key=len, reverse=True)),
    ]
    private = re.compile("|".join(patterns), re.IGNORECASE)
    return lambda text: private.sub(_HIDDEN, text)
