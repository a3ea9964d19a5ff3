"""An event loop in virtual time, on which a process can be paused or killed."""

import asyncio
import contextvars
import heapq
import itertools
from collections import deque

EPOCH = 1_700_000_000.0
_MOST_CANCELLATIONS = 100
# Tasks and callbacks inherit it, so all that a replica starts stops with that replica.
PROCESS = contextvars.ContextVar("process", default=None)


class Process:
    def __init__(self, name):
        self.name = name
        self.dead = False
        self.paused_until = 0.0
        self.pauses = []  # (start, length)

    def context(self):
        context = contextvars.Context()
        context.run(PROCESS.set, self)
        return context


class VirtualLoop(asyncio.AbstractEventLoop):
    """Runs all that one timer sets off before the next timer, and never sleeps."""

    def __init__(self, rng, on_error):
        self._rng = rng
        self._on_error = on_error
        self._now = 0.0
        self._ready = deque()
        self._timers = []
        self._order = itertools.count()
        self._tasks = []

    def time(self):
        return self._now

    def get_debug(self):
        return False

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, *, context=None, **options):
        self._tasks.append(asyncio.Task(coro, loop=self, context=context, **options))
        return self._tasks[-1]

    def call_soon(self, callback, *args, context=None):
        self._ready.append(asyncio.Handle(callback, args, self, context))
        return self._ready[-1]

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self._now + delay, callback, *args, context=context)

    def call_at(self, when, callback, *args, context=None):
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        heapq.heappush(self._timers, (when, next(self._order), handle))
        return handle

    def _timer_handle_cancelled(self, handle):
        pass

    def call_exception_handler(self, context):
        # The other reports come from the garbage collector, whose timing no seed fixes.
        if "handle" in context:
            self._on_error(context["exception"])

    def run_while(self, going):
        asyncio._set_running_loop(self)
        try:
            while going():
                if self._ready:
                    self._step(self._ready.popleft(), spread=0.0)
                else:
                    when, _, handle = heapq.heappop(self._timers)
                    self._now = max(self._now, when)
                    self._step(handle, spread=0.001)
        finally:
            asyncio._set_running_loop(None)

    def _step(self, handle, spread):
        if handle._cancelled:
            return
        process = handle._context.get(PROCESS)
        if process is None or (not process.dead and process.paused_until <= self._now):
            handle._run()
        elif process.dead:
            self._dropped(handle)
        else:
            # A process that wakes finds many timers due, and meets them in any order.
            when = process.paused_until + spread * self._rng.random()
            heapq.heappush(self._timers, (when, next(self._order), handle))

    def _dropped(self, handle):
        heapq.heappush(self._timers, (float("inf"), next(self._order), handle))

    def unwind(self):
        """Ends every task now, so that none is left to clean up during a later schedule."""
        self._ready += [t[2] for t in self._timers if not isinstance(t[2], asyncio.TimerHandle)]
        asyncio._set_running_loop(self)
        try:
            # Bounded: a task whose step pytest's time-out has interrupted never ends.
            for _ in range(_MOST_CANCELLATIONS):
                if not any([task.cancel() for task in self._tasks]):  # noqa: C419
                    break
                while self._ready:
                    if not (handle := self._ready.popleft())._cancelled:
                        handle._run()
        finally:
            asyncio._set_running_loop(None)
