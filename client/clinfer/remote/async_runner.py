"""Requests from asyncio. The event loop waits on the local socket, which saves two thread switches."""

import asyncio
from concurrent.futures import wait
from time import monotonic
from weakref import WeakKeyDictionary

from clinfer.client_state import MAX_IN_FLIGHT, ClientState
from clinfer.errors import DeadlineExceededError, Error
from clinfer.remote.calls import RemoteCall
from clinfer.remote.pool import deadline_after, with_deadline
from clinfer.remote.socket_connection import SocketConnection
from clinfer.runtime_api import Outputs, PreparedCall
from clinfer.wire.fields import Buffer


class AsyncRunner:
    """Threads do the rest: they open connections, retry, drive gRPC streams, and run networks in process."""

    def __init__(self, state: ClientState) -> None:
        self._state = state
        self._limits: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakKeyDictionary()

    async def run(self, call: PreparedCall, timeout: float | None) -> Outputs:
        if timeout is None:
            return await self._run(call, None)
        deadline = deadline_after(timeout)
        try:
            async with asyncio.timeout(deadline - monotonic()):
                return await self._run(call, deadline)
        except TimeoutError:
            raise DeadlineExceededError("there was no answer before the deadline") from None

    async def _run(self, call: PreparedCall, deadline: float | None) -> Outputs:
        if (loop := asyncio.get_running_loop()) not in self._limits:  # a semaphore serves one loop
            self._limits[loop] = asyncio.Semaphore(MAX_IN_FLIGHT)
        async with self._limits[loop]:
            if isinstance(call, RemoteCall) and (reply := await _exchange(call, deadline)) is not None:
                return call.read(reply)
            future = self._state.submit(call, deadline and deadline - monotonic())
            try:
                return await asyncio.wrap_future(future)
            except asyncio.CancelledError:
                if not future.cancel():  # its thread is filling the caller's arrays, which takes a moment
                    wait([future])
                raise


async def _exchange(call: RemoteCall, deadline: float | None) -> Buffer | None:
    """The reply over an idle socket connection, or None if a thread has to send the request."""
    request = call.request if deadline is None else with_deadline(call.request, deadline)
    idle = call.pool.idle
    try:
        connection = idle.pop()
    except IndexError:
        return None
    if not isinstance(connection, SocketConnection) or call.pool.lost_streams:
        idle.append(connection)
        return None
    unanswered = [] if call.repeatable else call.pool.unanswered_writes
    unanswered.append(None)
    try:
        reply = await connection.exchange_on_loop(request)
    except Error:
        unanswered.pop()
        idle.append(connection)
        raise
    except OSError as error:
        connection.close()
        call.pool.after_loss(error, call.repeatable)
        return None
    except BaseException:
        connection.close()  # the server sees it, and drops the request if that is still waiting
        raise
    unanswered.pop()
    idle.append(connection)
    return reply
