"""Gathers the requests that arrive while the last batch is under way into the next one."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Generic, TypeVar

from checkvalve.core.errors import StoreError

T = TypeVar("T")

_LARGEST_BATCH = 256
_LAZY_WAIT = 0.002


class Batcher(Generic[T]):
    """Keeps the order of submission. `run` gives a result or an exception for each item."""

    def __init__(
        self, run: Callable[[list[T]], Awaitable[Sequence[Any]]], on_error: Callable[[], None]
    ) -> None:
        self._run, self._on_error = run, on_error
        self._queue: list[tuple[T, asyncio.Future[Any]]] = []
        self._timer: asyncio.TimerHandle | None = None
        self._task: asyncio.Task[None] | None = None

    def submit(self, item: T, *, lazy: bool = False) -> asyncio.Future[Any]:
        """A lazy item waits a moment for another to start the batch."""
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        self._queue.append((item, future))
        if not lazy:
            self._start()
        elif self._task is None and self._timer is None:
            self._timer = loop.call_later(_LAZY_WAIT, self._start)
        return future

    def _start(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._task is None and self._queue:
            self._task = asyncio.create_task(self._drain())

    async def idle(self) -> None:
        self._start()
        if self._task:
            await asyncio.shield(self._task)

    async def _drain(self) -> None:
        try:
            while self._queue:
                batch, self._queue = self._queue[:_LARGEST_BATCH], self._queue[_LARGEST_BATCH:]
                try:
                    results = await self._run([item for item, _ in batch])
                except Exception as error:
                    # Those that queued up behind a dead store need not wait for it again.
                    batch, self._queue = batch + self._queue, []
                    results = [StoreError(str(error)) for _ in batch]
                for (_, future), result in zip(batch, results, strict=True):
                    if type(result) is StoreError:
                        self._on_error()
                    if future.done():
                        continue
                    if isinstance(result, Exception):
                        future.set_exception(result)
                    else:
                        future.set_result(result)
        finally:
            self._task = None
