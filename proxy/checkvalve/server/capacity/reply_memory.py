"""Memory for large replies, which the engine may keep whole, to check them or for a retry.

The call has been sent by then and cannot be refused, so a reply with no room is read later.
"""

import asyncio
from collections import Counter
from contextvars import ContextVar

SMALL_REPLY = 64 * 1024

_MOMENT = 0.005


class ReplyRoom:
    def __init__(self, size: int, max_body: int) -> None:
        self.free = size
        self.max_body = max_body
        self.used: Counter[object] = Counter()  # by agent
        self.leaders: dict[object, Seat] = {}  # one reply of each agent always moves on


class Seat:
    """One call's part of the room."""

    __slots__ = ("_agent", "_is_over", "_room", "_size")

    def __init__(self, room: ReplyRoom, agent: object) -> None:
        self._room = room
        self._agent = agent
        self._size = 0
        self._is_over = False

    async def grow_to(self, size: int) -> None:
        """Waits while the agent has more than it leaves free."""
        room, agent, pause = self._room, self._agent, _MOMENT
        if self._is_over or size > room.max_body:  # such a reply is not kept
            self._resize(0)
            return
        self._resize(size)
        while room.used[agent] > room.free and not self._is_over:
            if room.leaders.setdefault(agent, self) is self:
                return
            await asyncio.sleep(pause)
            pause = min(0.5, pause * 1.5)

    def leave(self) -> None:
        self._is_over = True
        self._resize(0)

    def _resize(self, size: int) -> None:
        if more := size - self._size:
            room, agent, self._size = self._room, self._agent, size
            room.free -= more
            room.used[agent] += more
            if not room.used[agent]:
                del room.used[agent]
            if not size and room.leaders.get(agent) is self:
                del room.leaders[agent]


# Of the call that is being served. The engine stands between the gateway and the reply.
seat: ContextVar[Seat | None] = ContextVar("seat", default=None)
