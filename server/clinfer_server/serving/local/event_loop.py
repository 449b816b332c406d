"""An epoll event loop in the leader/followers pattern.

One thread, the leader, reads all the sockets. It also runs the tasks that their requests set off, so a lone
request is never handed to another thread, and quick ones from many callers need no thread woken. If a socket
becomes readable while the leader is in a slow task, a follower takes the loop over.

A task that can suspend is a coroutine of the leader, which goes on reading and running others while the
device works. Coroutines cannot change thread, so the leader runs no other kind of task while it has any.
"""

import logging
import os
import select
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from time import monotonic
from typing import Protocol

from clinfer import fast_paths
from clinfer_server.backends.coroutines import Coroutines
from clinfer_server.runtime.scheduling.scheduler import event_loop
from clinfer_server.thread_pool import ThreadPool

log = logging.getLogger(__name__)

_QUICK_SECONDS = 300e-6
"""A shorter task holds the sockets up for less time than changing the leader would take."""
_STALL_SECONDS = 0.01
"""A task that was expected to be quick holds them up for twice this at most."""
_BUSY_SECONDS = 100e-6
_LONE_TASKS = 16
"""After so many tasks that overlapped nothing, the leader blocks for the device, which answers sooner."""
_OVERDUE_SECONDS, _PAUSE_SECONDS = 0.05, 0.001
"""A coroutine suspended for so long goes before new tasks. If all are, the leader pauses between polls."""
_ONCE = select.EPOLLIN | select.EPOLLONESHOT


class Task(Protocol):
    @property
    def expected_seconds(self) -> float: ...

    @property
    def can_suspend(self) -> bool: ...

    def run(self) -> "Task | None":
        """Returns the task that follows from it."""


Step = Callable[[], Task | None]
"""A task, or a coroutine's part up to its next suspension."""
Reader = Callable[[], Task | None]
"""Called by the leader when its descriptor is ready. It must not wait; a task may."""


class EventLoop:
    def __init__(self, threads: Executor, is_idle: Callable[[], bool]) -> None:
        """`threads` run the tasks that the leader has no time for. `is_idle` is false during any run."""
        self._threads = threads
        self._own_threads = ThreadPool()
        """The leader and the follower never end, so no task may be left waiting for their threads."""
        self._readers: dict[int, Reader] = {}
        self._sockets = select.epoll()
        self._tasks: deque[Task] = deque()
        self._leading = threading.Lock()
        """Held by the leader, except during a task."""
        self._polls = fast_paths.enabled().busy_polling
        self._suspends = fast_paths.enabled().asynchronous_runs
        self._is_idle = is_idle
        self._was_brief = False
        self._slow_thread: int | None = None
        """The leader, from the start of a slow task to its first reply."""
        self._quick_tasks = self._lone_tasks = 0
        self._is_timed = False
        """Whether the follower wakes now and then, to see that quick tasks end."""
        self._start_timing = os.eventfd(0)
        self._follower = select.epoll()
        self._follower.register(self._start_timing, select.EPOLLIN)
        self._follower.register(self._sockets, 0)
        self._wake_up = os.eventfd(0)
        self.add(self._wake_up, self._on_wake_up)
        self._leading.acquire()
        self._own_threads.submit(self._take_over)

    def add(self, descriptor: int, reader: Reader, events: int = select.EPOLLIN) -> None:
        """Any thread may add, modify and remove."""
        self._readers[descriptor] = reader
        self._sockets.register(descriptor, events)

    def modify(self, descriptor: int, events: int) -> None:
        self._sockets.modify(descriptor, events)

    def remove(self, descriptor: int) -> None:
        self._sockets.unregister(descriptor)
        del self._readers[descriptor]

    def defer(self, task: Task) -> None:
        """For a reader that has more tasks than the one that it returns."""
        self._tasks.append(task)

    def post(self, task: Task) -> None:
        """Any thread may give the leader a task to run as a coroutine."""
        self._tasks.append(task)
        self._lone_tasks = 0
        os.eventfd_write(self._wake_up, 1)

    def before_reply(self) -> None:
        """Treat the rest of this thread's task as quick.

        Otherwise a caller that comes straight back would wake the follower, and change the leader each time.
        """
        if self._slow_thread == threading.get_ident():
            self._slow_thread = None
            self._follower.modify(self._sockets, 0)
            self._time_quick_task()

    def _take_over(self) -> None:
        self._own_threads.submit(self._follow)
        self._lone_tasks = 0
        event_loop.set(self.post if self._suspends else None)
        coroutines = Coroutines[Task]()
        while self._lead_once(coroutines):
            pass

    def _on_wake_up(self) -> None:
        os.eventfd_read(self._wake_up)

    def _lead_once(self, coroutines: Coroutines[Task]) -> bool:
        """Read what is readable, then take one step. False if another thread has become the leader."""
        tasks = self._tasks
        for descriptor, _ in self._sockets.poll(0) if tasks else self._wait(coroutines):
            if coroutines.suspended:
                self._lone_tasks = 0
            try:
                if (reader := self._readers.get(descriptor)) and (new := reader()):
                    tasks.append(new)
            except Exception:  # as when memory runs out. Nobody could take over from a leader that ended here
                log.exception("a socket could not be read")
        step, is_slow = self._next_step(coroutines)
        if not step:
            return True
        self._slow_thread = threading.get_ident() if is_slow else None
        self._leading.release()  # before the follower hears of the task, since it tries the lock only once
        if is_slow:
            self._follower.modify(self._sockets, _ONCE)
        else:
            self._time_quick_task()
        following = deque(filter(None, [step()]))
        del step
        if not self._leading.acquire(blocking=False):
            self._step_down(coroutines, following)
            return False
        if self._slow_thread:
            self._slow_thread = None
            self._follower.modify(self._sockets, 0)
        tasks += following
        return True

    def _next_step(self, coroutines: Coroutines[Task]) -> tuple[Step | None, bool]:
        """It comes with whether it is slow. New runs go first, so that the device has work."""
        tasks, suspended = self._tasks, coroutines.suspended
        if suspended and _is_overdue(suspended[0].suspended_at) and (step := coroutines.next_step()):
            return step, False
        while tasks:
            task = tasks.popleft()
            self._lone_tasks = 0 if tasks or suspended else self._lone_tasks + 1
            if self._lone_tasks < _LONE_TASKS and self._suspends and task.can_suspend:
                return partial(coroutines.start, task.run), False
            if suspended:
                self._threads.submit(_run_all, deque([task]))
                continue
            is_slow = task.expected_seconds > _QUICK_SECONDS
            while is_slow and tasks:
                self._threads.submit(_run_all, deque([tasks.popleft()]))
            return task.run, is_slow
        return coroutines.next_step(), False

    def _step_down(self, coroutines: Coroutines[Task], following: deque[Task]) -> None:
        """End this thread's coroutines. One may be long or hang, so the new leader gets the tasks first."""
        while step := coroutines.next_step(only_ready=False):
            while following:
                self.post(following.pop())
            following.extend(filter(None, [step()]))
        while following and (len(following) > 1 or (self._suspends and following[0].can_suspend)):
            self.post(following.pop())
        _run_all(following)

    def _time_quick_task(self) -> None:
        self._quick_tasks += 1
        if not self._is_timed:
            self._is_timed = True
            os.eventfd_write(self._start_timing, 1)

    def _wait(self, coroutines: Coroutines[Task]) -> list[tuple[int, int]]:
        """Busy polling: stay awake if the last wait was brief. Waking a core takes as long as a small run.

        Not during a run, which would have to share its cores and the GIL.
        """
        if suspended := coroutines.suspended:
            return self._sockets.poll(_PAUSE_SECONDS if _is_overdue(suspended[-1].suspended_at) else 0)
        until = monotonic() + _BUSY_SECONDS
        while self._was_brief and self._is_idle() and monotonic() < until:
            os.sched_yield()  # the caller may be waiting for this very core
            if events := self._sockets.poll(0):
                return events
        events = self._sockets.poll()
        self._was_brief = self._polls and monotonic() < until
        return events

    def _follow(self) -> None:
        seen = -1
        while True:
            woken_by = [each for each, _ in self._follower.poll(_STALL_SECONDS if self._is_timed else -1)]
            if self._start_timing in woken_by:
                os.eventfd_read(self._start_timing)
            if not woken_by:
                self._is_timed = False  # first, so that a task which starts now is either seen or wakes us
            is_stalled = not woken_by and seen == self._quick_tasks
            if seen != self._quick_tasks:
                seen, self._is_timed = self._quick_tasks, True
            if (is_stalled or self._sockets.fileno() in woken_by) and self._leading.acquire(blocking=False):
                self._take_over()
                return


def _is_overdue(suspended_at: float) -> bool:
    return monotonic() - suspended_at > _OVERDUE_SECONDS


def _run_all(tasks: deque[Task]) -> None:
    """The queue is emptied, so that nothing keeps a finished request alive."""
    while tasks:
        tasks.extend(filter(None, [tasks.pop().run()]))
