"""Making room for one run while others start."""

import pytest

from clinfer_server.backends.opencl.device.spare_memory import NoRoomError, SpareMemory


class Holder:
    user = None

    def __init__(self, spare_bytes):
        self.spare_bytes = spare_bytes

    def shrink(self):
        self.spare_bytes = 0


@pytest.mark.parametrize("rivals", [0, 1, 2])
def test_memory_is_reclaimed_again_if_another_run_takes_it_first(rivals):
    spare, holder, starting = SpareMemory(), Holder(24), [24] * rivals
    spare.add(holder)

    def attempt():
        if not holder.spare_bytes and starting:
            holder.spare_bytes = starting.pop()
        if holder.spare_bytes:
            raise NoRoomError("no room")
        return "done"

    assert spare.with_room(attempt) == "done"
