"""A clock for what a run costs, when runs that overlap slow each other down."""

from time import monotonic


class SharedClock:
    """The virtual time of processor sharing: with n runs in progress, it advances at 1/n of real time.

    It takes no lock, since a rare race only blurs a measurement.
    """

    def __init__(self) -> None:
        self.runs: set[object] = set()
        self._seconds = self._updated = 0.0

    def now(self) -> float:
        return self._seconds + (monotonic() - self._updated) / (len(self.runs) or 1)

    def begin(self, run: object, time: float) -> float:
        """`time` is by `time.monotonic`. This and `end` give this clock's time."""
        self._advance(time)
        self.runs.add(run)
        return self._seconds

    def end(self, run: object, time: float) -> float:
        self._advance(time)
        self.runs.discard(run)
        return self._seconds

    def _advance(self, time: float) -> None:
        self._seconds += (time - self._updated) / (len(self.runs) or 1)
        self._updated = time


clock = SharedClock()
"""That of the process, whose runs all share the GIL."""
