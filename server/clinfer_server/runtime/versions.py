"""A model's newest version is the network NAME, and each other is NAME:VERSION. That form pins any."""

FIRST_VERSION = "1"


def pinned_name(name: str, version: str) -> str:
    return f"{name}:{version}"


def split_pinned(name: str) -> tuple[str, str]:
    """The model's name and the version, which is "" if none is pinned."""
    model, _, version = name.rpartition(":")
    return (model, version) if model and version.isdecimal() else (name, "")
