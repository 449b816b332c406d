"""The keys of the streams that CancelStreams has named."""

import threading
from collections import OrderedDict
from collections.abc import Collection

from clinfer.errors import InvalidArgumentError
from clinfer.wire.streams import MAX_KEY_LENGTH

_KEPT_KEYS = 16384


class CancelledKeys:
    """The latest ones, for streams that are still on their way.

    The engine holds them, so a key counts as soon as it is added, whichever front end has the stream.
    """

    def __init__(self) -> None:
        self._keys: OrderedDict[str, None] = OrderedDict()
        self._lock = threading.Lock()

    def __contains__(self, key: str | None) -> bool:
        return key in self._keys

    def add(self, keys: Collection[str]) -> None:
        if not all(0 < len(key) <= MAX_KEY_LENGTH for key in keys):
            raise InvalidArgumentError(f"a stream's key has 1 to {MAX_KEY_LENGTH} characters")
        with self._lock:
            self._keys.update(dict.fromkeys(keys))
            while len(self._keys) > _KEPT_KEYS:
                self._keys.popitem(last=False)
