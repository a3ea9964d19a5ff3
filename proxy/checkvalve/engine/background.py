"""Work that goes on after the agent has its answer."""

import asyncio
import contextlib
import logging
import sys
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from checkvalve.core.errors import StoreError

log = logging.getLogger(__name__)

T = TypeVar("T")
Step = Callable[[], Awaitable[Any]]

_RETRY_EVERY = 0.5
_SWITCH_EVERY = 0.0005  # the loop waits this long for the interpreter after each system call
# Past this, a long outage would use up memory. What is dropped is recovered by its lease.
_MOST_RETRYING = 10_000


class Background:
    """The tasks that outlive a request. A stop waits for them."""

    def __init__(self) -> None:
        self.draining = False
        self.ends_streams = self.ends_reads = False  # the later steps of a stop
        self._tasks: dict[asyncio.Task[Any], bool] = {}
        self._retrying = 0
        self._thread: ThreadPoolExecutor | None = None

    def work_aside(self, stack: contextlib.AsyncExitStack) -> None:
        """From now on, `compute` has a thread. Only one, so that the loop has only one rival."""
        self._thread = ThreadPoolExecutor(1, "large-requests")
        stack.callback(self._thread.shutdown, wait=False, cancel_futures=True)
        sys.setswitchinterval(_SWITCH_EVERY)

    async def compute(self, is_large: bool, work: Callable[..., T], *args: Any) -> T:
        """For work with no I/O that grows with a request. Other calls go on meanwhile."""
        if not is_large or self._thread is None:
            return work(*args)
        return await asyncio.wrap_future(self._thread.submit(work, *args))

    def spawn(self, work: Coroutine[Any, Any, T], *, drain: bool = True) -> asyncio.Task[T]:
        """With `drain`, a clean stop waits for it."""
        task = asyncio.create_task(work)
        self._tasks[task] = drain
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Task[Any]) -> None:
        del self._tasks[task]
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, StoreError):
            log.error("background work failed", exc_info=error)

    async def persist(self, step: Step) -> None:
        """Tries a step now. If the store is down, it is tried again in the background."""
        try:
            await step()
        except StoreError:
            self.persist_later(step)

    def persist_later(self, step: Step) -> bool:
        if self._retrying >= _MOST_RETRYING:
            return False
        self.spawn(self._retry(step))
        return True

    async def _retry(self, step: Step) -> None:
        self._retrying += 1
        try:
            while True:
                try:
                    await step()
                    return
                except StoreError:
                    await asyncio.sleep(_RETRY_EVERY)
        finally:
            self._retrying -= 1

    async def stop(self, grace: float) -> None:
        deadline = asyncio.get_running_loop().time() + grace
        while awaited := [task for task, drain in self._tasks.items() if drain]:
            left = deadline - asyncio.get_running_loop().time()
            if left <= 0:
                break
            await asyncio.wait(awaited, timeout=left)
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(list(self._tasks))
