"""Lets plain, blocking test code drive an event loop on which waiting takes no time."""

import asyncio
import contextlib

import greenlet

from checkvalve.authoring.testing.clock import InstantLoop
from tests.support.waiting import time_passes_by


class World:
    """Time passes only while the test waits for something.

    It also stands in for a thread pool. Each job is a greenlet, so jobs overlap in the same order
    on every run.
    """

    def __init__(self):
        self.loop = InstantLoop()
        self.errors = []
        self.loop.set_exception_handler(lambda _, context: self.errors.append(context))
        self._main = greenlet.getcurrent()
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        self._stack.callback(self.loop.close)
        self._stack.callback(self._cancel_the_rest)
        self._stack.enter_context(time_passes_by(lambda seconds: self.run(asyncio.sleep(seconds))))
        return self

    def __exit__(self, *_):
        self._stack.close()
        assert self.errors == []

    def _cancel_the_rest(self):
        for task in (tasks := asyncio.all_tasks(self.loop)):
            task.cancel()
        if tasks:
            self.run(asyncio.gather(*tasks, return_exceptions=True))
        self.run(self.loop.shutdown_asyncgens())

    def run(self, work):
        future, job = asyncio.ensure_future(work, loop=self.loop), greenlet.getcurrent()
        if job is self._main:
            return self.loop.run_until_complete(future)
        future.add_done_callback(lambda _: job.switch())
        self._main.switch()
        return future.result()

    def submit(self, function, *args, **kwargs):
        done = self.loop.create_future()

        def job():
            try:
                done.set_result(function(*args, **kwargs))
            except (Exception, asyncio.CancelledError) as error:
                done.set_result(error)

        greenlet.greenlet(job).switch()
        return _Job(self, done)

    def map(self, function, items):
        return [job.result() for job in [self.submit(function, item) for item in items]]


class _Job:
    def __init__(self, world, done):
        self._world, self._done = world, done

    def result(self):
        if isinstance(result := self._world.run(self._done), BaseException):
            raise result
        return result
