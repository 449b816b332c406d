"""How a request waits for its network."""

import math
from typing import NamedTuple


class QueuePolicy(NamedTuple):
    level: int = 0
    """Lower levels run first. A request with no policy is at 0."""
    timeout: float = math.inf
    """The seconds that it may wait in the queue."""
    delays: bool = False
    """Whether it then goes behind the others of its level, and is not refused."""
    max_size: float = math.inf
    """It is refused if so many of its level are waiting."""
