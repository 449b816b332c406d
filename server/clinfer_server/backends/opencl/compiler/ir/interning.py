"""Hash-consing: equal IR objects are one object, which caches what is computed about it."""

import copyreg
from collections.abc import Callable
from typing import Any, ClassVar, Generic, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")


class cached_property(Generic[T]):
    """Python 3.11's own takes a lock, which costs more than most of what is cached here."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self._name = compute, compute.__name__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        value = instance.__dict__[self._name] = self._compute(instance)
        return value


def token(argument: object) -> object:
    """An argument's key in a table of interned objects. Holding the argument itself would keep cycles alive.

    An object that compares by value gives its `text`.
    """
    return argument if isinstance(argument, int | bytes | str) else getattr(argument, "text", id(argument))


class Interned(type):
    """Equal arguments give the same object, so it compares by identity and shares its cached properties.

    Unpickling interns it anew.
    """

    _made: ClassVar[WeakValueDictionary[tuple[Any, ...], Any]] = WeakValueDictionary()

    def __init__(cls, *definition: Any) -> None:
        super().__init__(*definition)
        copyreg.pickle(cls, lambda made: (cls, made._arguments))

    def __call__(cls, *arguments: Any) -> Any:
        key = (cls, *map(token, arguments))
        if (made := cls._made.get(key)) is None:
            made = cls._made[key] = super().__call__(*arguments)
            made._arguments = arguments
        return made
