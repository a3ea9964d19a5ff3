"""What the engine asks of a protocol. Message itself is plain HTTP."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from checkvalve.core.call import Operation, Scope
from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Bounds, Headers, Reply
from checkvalve.core.lifecycle import State
from checkvalve.core.values import compact
from checkvalve.core.verdicts import Refusal
from checkvalve.wire.payload import Payload, header_map, reply_data

MOST_OPERATIONS = 200

# Is fed a streaming reply piece by piece, and says when the answer is complete.
Watcher = Callable[[bytes], bool]


@dataclass(slots=True)
class Answer:
    """A reply, as policies see it."""

    head: Reply
    body: Any = None
    error: bool = False  # the protocol reports an error inside a successful HTTP reply
    is_data: bool = False  # it succeeded, and `value` is JSON
    value: Any = None  # what a resource's read gave
    absent: bool = False  # what counts as `missing` unless the policy says otherwise

    def scope(self) -> Scope:
        status, headers = self.head.status, header_map(self.head.headers)
        error = self.error or status >= 400
        return {
            "response": {"status": status, "headers": headers, "body": self.body, "error": error}
        }


@dataclass(frozen=True, slots=True)
class Proof:
    """The outcome that a reply shows, unless the policy says otherwise."""

    state: State
    detail: str = ""
    quiet: bool = False  # if unknown, it enters the queue only once it is in a call's way
    continues: bool = False  # it had no effect yet, and the client will send its next round
    task: str = ""  # the upstream carries on with it, as the task that has this id


def status_proof(status: int) -> Proof:
    if 200 <= status < 300 or status in (301, 302, 303):
        return Proof(State.APPLIED)
    return Proof(State.FAILED if status in (307, 308) or 400 <= status < 500 else State.UNKNOWN)


def json_reply(data: Any, status: int = 200) -> Reply:
    return Reply(status, Headers({"Content-Type": "application/json"}), compact(data).encode())


class Message:
    operations: Sequence[Operation] = ()
    # Why it cannot be judged. Kept, not raised, so that the refusal has the protocol's shape.
    problem: Unreadable | Refusal | None = None
    # It was not sent to the protocol's endpoint, so it may also be an ordinary HTTP call.
    is_guess = False
    proves_by_body = False  # `proof` needs the whole reply
    is_batch = False
    hanging_up_cancels = False
    is_later_round = False  # it answers the upstream's question; `released_meaning` is the first's
    # Where a call is cancelled by another message: this one's names, and those that it cancels.
    names: Sequence[str] = ()
    cancels: Sequence[str] = ()

    def meaning(self, payload: Payload, ignore: Sequence[str]) -> Any:
        """JSON data that is equal for two requests exactly when they ask for the same."""
        return payload.meaning(ignore)

    def released_meaning(self, payload: Payload, ignore: Sequence[str]) -> Any:
        """What a released version took for `meaning`, or None if that is the same."""
        return None

    def refusal(self, refusal: Refusal, text: str) -> Reply | None:
        """None leaves the shape to the API's dialect."""
        return None

    def answer(self, reply: Reply, bounds: Bounds, operation: Operation | None) -> Answer:
        """Raises Unreadable."""
        body, is_json = reply_data(reply, bounds)
        succeeded = is_json and 200 <= reply.status < 300
        return Answer(reply, body, is_data=succeeded, value=body, absent=reply.status == 404)

    def proof(self, head: Reply, whole: Reply | None, bounds: Bounds) -> Proof:
        return status_proof(head.status)

    def watcher(self, head: Reply) -> Watcher | None:
        """For a reply that must reach the agent live, although `proof` needs its end."""
        return None

    def last_words(self, sent: Reply | None, refusal: Reply) -> bytes | None:
        """The refusal as the end of a watched stream that stopped short. None cuts it off."""
        return None

    def to_store(self, reply: Reply, bounds: Bounds) -> Reply:
        return reply

    def from_store(self, reply: Reply) -> Reply:
        """A stored reply, addressed to this request."""
        return reply

    def summarised(self, reply: Reply, value: Any) -> Reply:
        """The reply with another body, and without the headers that described the first."""
        short = json_reply(value, reply.status)
        described = ("content-", "etag", "digest", "repr-digest")
        short.headers.extend(
            (n, v) for n, v in reply.headers.items() if not n.lower().startswith(described)
        )
        return short

    def reply_of(self, item: Any) -> Reply:
        """What to store as the reply when a read-back has found the call's effect."""
        return json_reply(item)


PLAIN = Message()
