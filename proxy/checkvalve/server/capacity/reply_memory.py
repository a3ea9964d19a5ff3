"""Memory for large replies, which the engine may keep whole, to check them or for a retry.

The call has been sent by then and cannot be refused, so a reply with no room is read later.
"""

import asyncio
from collections import Counter
from contextvars import ContextVar

SMALL_REPLY = 64 * 1024

_MOMENT = 0.005


class ReplyMemory:
    def __init__(self, size: int, max_body: int) -> None:
        self.free = size
        self.max_body = max_body
        self.used: Counter[object] = Counter()  # by agent
        self.leaders: dict[object, ReplySpace] = {}  # one reply of each agent always moves on


class ReplySpace:
    """One call's part of that memory."""

    __slots__ = ("_agent", "_is_over", "_memory", "_size")

    def __init__(self, memory: ReplyMemory, agent: object) -> None:
        self._memory = memory
        self._agent = agent
        self._size = 0
        self._is_over = False

    async def grow_to(self, size: int) -> None:
        """Waits while the agent has more than it leaves free."""
        memory, agent, pause = self._memory, self._agent, _MOMENT
        if self._is_over or size > memory.max_body:  # such a reply is not kept
            self._resize(0)
            return
        self._resize(size)
        while memory.used[agent] > memory.free and not self._is_over:
            if memory.leaders.setdefault(agent, self) is self:
                return
            await asyncio.sleep(pause)
            pause = min(0.5, pause * 1.5)

    def leave(self) -> None:
        self._is_over = True
        self._resize(0)

    def _resize(self, size: int) -> None:
        if more := size - self._size:
            memory, agent, self._size = self._memory, self._agent, size
            memory.free -= more
            memory.used[agent] += more
            if not memory.used[agent]:
                del memory.used[agent]
            if not size and memory.leaders.get(agent) is self:
                del memory.leaders[agent]


# Of the call that is being served. The engine stands between the gateway and the reply.
reply_space: ContextVar[ReplySpace | None] = ContextVar("reply_space", default=None)
