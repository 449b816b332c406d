"""Runs for asyncio. The event loop itself waits on the local socket, which saves two changes of thread."""

import asyncio
from concurrent.futures import wait
from time import monotonic
from weakref import WeakKeyDictionary

from clinfer.connection import Call, Outputs
from clinfer.errors import DeadlineExceededError, Error
from clinfer.remote.calls import RemoteCall
from clinfer.remote.pool import deadline_after, with_deadline
from clinfer.remote.socket_lane import SocketLane
from clinfer.session import MAX_IN_FLIGHT, Session
from clinfer.wire.fields import Buffer


class Awaiter:
    """A thread does all else: it opens lanes, retries, drives gRPC streams, and runs networks in process."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._rooms: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakKeyDictionary()

    async def run(self, call: Call, timeout: float | None) -> Outputs:
        if timeout is None:
            return await self._run(call, None)
        deadline = deadline_after(timeout)
        try:
            async with asyncio.timeout(deadline - monotonic()):
                return await self._run(call, deadline)
        except TimeoutError:
            raise DeadlineExceededError("there was no answer before the deadline") from None

    async def _run(self, call: Call, deadline: float | None) -> Outputs:
        if (loop := asyncio.get_running_loop()) not in self._rooms:  # a semaphore serves one loop
            self._rooms[loop] = asyncio.Semaphore(MAX_IN_FLIGHT)
        async with self._rooms[loop]:
            if isinstance(call, RemoteCall) and (reply := await _exchange(call, deadline)) is not None:
                return call.read(reply)
            future = self._session.submit(call, deadline and deadline - monotonic())
            try:
                return await asyncio.wrap_future(future)
            except asyncio.CancelledError:
                if not future.cancel():  # its thread is filling the caller's arrays, which takes a moment
                    wait([future])
                raise


async def _exchange(call: RemoteCall, deadline: float | None) -> Buffer | None:
    """None leaves the request to a thread."""
    request = call.request if deadline is None else with_deadline(call.request, deadline)
    idle = call.pool.idle
    try:
        lane = idle.pop()
    except IndexError:
        return None
    if not isinstance(lane, SocketLane) or call.pool.lost_streams:
        idle.append(lane)
        return None
    try:
        reply = await lane.exchange_on_loop(request)
    except Error:
        idle.append(lane)
        raise
    except OSError as error:
        lane.close()
        call.pool.after_loss(error, call.repeatable)
        return None
    except BaseException:
        lane.close()  # the server sees it, and drops the request if that is still waiting
        raise
    idle.append(lane)
    return reply
