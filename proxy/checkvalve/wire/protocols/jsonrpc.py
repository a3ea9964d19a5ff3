"""Plain JSON-RPC. A policy names its calls by their path, and its `id` is no part of a call."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec

from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Bounds, Reply
from checkvalve.core.lifecycle import State
from checkvalve.core.values import canonical, compact, dig, shown
from checkvalve.wire.compression import decompress
from checkvalve.wire.payload import Payload, reply_data
from checkvalve.wire.protocols.base import MOST_OPERATIONS, Message, Proof, status_proof

NEVER_RAN = (-32700, -32600, -32601, -32602)
_Response = dict[str, msgspec.Raw]  # each value as it was written, so that no number is rounded


def is_json_rpc(body: Any) -> bool:
    entries = body if isinstance(body, list) else [body]
    return 0 < len(entries) <= MOST_OPERATIONS and all(
        isinstance(entry, dict)
        and isinstance(entry.get("method"), str)
        and ("jsonrpc" in entry or entry.keys() == {"method", "params", "id"})
        for entry in entries
    )


class JsonRpcMessage(Message):
    proves_by_body = True

    def __init__(self, body: Any) -> None:
        entries = body if isinstance(body, list) else [body]
        self._ids = [compact(entry["id"]) for entry in entries if "id" in entry]

    def meaning(self, payload: Payload, ignore: Sequence[str]) -> Any:
        return [payload.query_meaning(ignore), *payload.meaning([*ignore, "id"])[1:]]

    def released_meaning(self, payload: Payload, ignore: Sequence[str]) -> Any:
        return payload.meaning(ignore)

    def proof(self, head: Reply, whole: Reply | None, bounds: Bounds) -> Proof:
        if whole is None or not 200 <= head.status < 300:
            return status_proof(head.status)
        body, _ = reply_data(whole, bounds)
        responses = body if isinstance(body, list) else [body]
        errors = [r["error"] for r in responses if isinstance(r, dict) and r.get("error")]
        if not errors or len(errors) < len(responses):
            return Proof(State.APPLIED)
        never_ran = all(dig(error, "code") in NEVER_RAN for error in errors)
        state = State.FAILED if never_ran else State.UNKNOWN
        return Proof(state, f"the error {shown(errors[0])}", quiet=True)

    def to_store(self, reply: Reply, bounds: Bounds) -> Reply:
        """Unpacked, and in the order of the requests."""
        with contextlib.suppress(Unreadable, ValueError, KeyError, RecursionError):
            body = _decode(decompress(reply.body, reply.headers, bounds.size))
            if isinstance(body, list):
                body.sort(key=lambda response: self._ids.index(_id_of(response)))
            return _with_body(reply, body)
        return reply

    def from_store(self, reply: Reply) -> Reply:
        with contextlib.suppress(ValueError, KeyError, RecursionError):
            body = _decode(reply.body)
            responses = body if isinstance(body, list) else [body]
            if set(map(_id_of, responses)) != set(self._ids):
                for response, own in zip(responses, self._ids, strict=True):
                    response["id"] = msgspec.Raw(own)
                return _with_body(reply, body)
        return reply


def _decode(text: bytes) -> _Response | list[_Response]:
    try:
        body: _Response | list[_Response] = msgspec.json.decode(
            text, type=_Response | list[_Response]
        )
    except msgspec.DecodeError as error:
        raise ValueError(error) from None
    return body


def _id_of(response: _Response) -> str:
    return canonical(msgspec.json.decode(response["id"]))


def _with_body(reply: Reply, body: Any) -> Reply:
    headers = reply.headers.copy()
    for name in ("Content-Encoding", "Content-Length"):
        headers.popall(name, None)
    return replace(reply, headers=headers, body=msgspec.json.encode(body))
