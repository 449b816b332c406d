"""The arguments that the lab's commands share."""

import argparse
from collections.abc import Collection
from pathlib import Path


def parser_for(description: str, targets: Collection[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL")
    parser.add_argument("--targets", nargs="+", choices=list(targets), default=list(targets), metavar="NAME")
    parser.add_argument("--precisions", nargs="+", choices=["fp32", "fp16"], default=["fp32", "fp16"])
    return parser
