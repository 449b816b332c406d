"""A table of functions by operator, which a decorator fills."""

from collections.abc import Callable
from typing import TypeVar

F = TypeVar("F")


class Registry(dict[str, F]):
    def register(self, *ops: str) -> Callable[[F], F]:
        """Each argument is a list of operators, separated by spaces."""

        def add(function: F) -> F:
            self.update(dict.fromkeys(" ".join(ops).split(), function))
            return function

        return add
