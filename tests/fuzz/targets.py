"""Each target takes any bytes, and raises only where the product has a fault."""

import contextlib
import gzip
import json
import zlib

import brotli
import yaml

from checkvalve.core.address import plain_segments
from checkvalve.core.call import Call
from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Headers, Request
from checkvalve.core.ids import digest
from checkvalve.core.values import shown
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine.request.matching import Matcher, SentRequest
from checkvalve.engine.request.routing import find_route
from checkvalve.policy.expressions import EvaluationError
from checkvalve.policy.loader import load
from checkvalve.policy.reading.document import PolicyError
from checkvalve.policy.sources import Source, read_sources
from checkvalve.wire.compression import decompress, zstd
from checkvalve.wire.credentials import credential
from checkvalve.wire.dialects import render
from checkvalve.wire.payload import BodyHash, Payload
from checkvalve.wire.protocols.base import PLAIN
from checkvalve.wire.protocols.detect import detect
from checkvalve.wire.protocols.sse import EventReader
from tests.fuzz import seeds
from tests.fuzz.decoders import DECODERS
from tests.fuzz.inputs import BOUNDS, cut, http_message, http_reply, places

POLICY = load(
    [
        *read_sources([], ["aws", "github"]),
        Source("shop.yaml", seeds.SHOP),
        Source("tools.yaml", seeds.TOOLS),
    ]
)
PACKERS = {"gzip": gzip.compress, "deflate": zlib.compress, "br": brotli.compress}
PACKERS["zstd"] = zstd.compress


def exchange(data):
    """A request as `METHOD ORIGIN TARGET`, and then its reply, from decoding to a replay."""
    asked, _, answered = data.partition(seeds.THEN)
    first, headers, body = http_message(asked)
    method, origin, target = [*first.split(" "), "", ""][:3]
    if not method.isascii() or not method.isalpha():
        return
    request, message, dialect = Request(method, origin, target, headers, body), PLAIN, "generic"
    try:
        route = find_route(POLICY, request)
        payload, dialect = Payload(request, BOUNDS), route.api.dialect
        below = route.base.below(plain_segments(request.path))
        message = detect(route.api, below, request, payload, BOUNDS)
        digest(credential(headers, [*payload.query, *payload.form]))
        call = Call(
            id="c_1",
            time=0,
            agent="agent",
            api=route.api.name,
            request=request,
            method=method,
            path="",
            base=str(route.base),
            identity="",
        )
        found = Matcher(POLICY, route, SentRequest(payload), payload).match(call, message)
        message = found.message
        digest(message.meaning(payload, ["note", "a.b"]))
        route.api.masker.mask([payload.display(), found.call.args])
    except (Unreadable, EvaluationError, Refusal) as problem:
        render(Refusal(Verdict.INVALID, str(problem)), "c_1", dialect, message)
        return
    # A reason may quote anything that the agent or the upstream sent.
    quoted = f"{shown(found.call.args)} {target} \ud800"
    render(Refusal(Verdict.BLOCKED, quoted), "c_1", dialect, message)
    _reply(message, found.call.operation, answered)


def _reply(message, operation, text):
    reply = http_reply(text)
    if watcher := message.watcher(reply):
        watcher(reply.body)
    for read in (
        lambda: message.proof(reply, reply, BOUNDS),
        lambda: message.answer(reply, BOUNDS, operation).scope(),
        lambda: message.from_store(message.to_store(reply, BOUNDS)),
    ):
        with contextlib.suppress(Unreadable):
            read()


def compression(data):
    for name, pack in PACKERS.items():
        headers = Headers({"Content-Encoding": name})
        with contextlib.suppress(Unreadable):
            assert len(decompress(data, headers, 4096)) <= 4096
        assert decompress(pack(data), headers, len(data) + 1) == data


def streams(data):
    """Where the network cuts a stream must make no difference."""
    data, pieces = cut(data)
    reader = EventReader()
    assert [event for piece in pieces for event in reader.feed(piece)] == EventReader().feed(data)
    headers = Headers({"Content-Type": "multipart/form-data; boundary=-b-"})
    whole, in_pieces = BodyHash(headers), BodyHash(headers)
    whole.update(data)
    for piece in pieces:
        in_pieces.update(piece)
    assert whole.hexdigest() == in_pieces.hexdigest()


def policy(data):
    try:
        load([Source("fuzzed.yaml", data)], environ={"KEY": "secret"})
    except PolicyError as error:
        assert error.mistakes
        str(error).encode()


def policy_value(data):
    """Most changed bytes only break the YAML. This puts a value of any type in a valid file."""
    if len(data) < 3:
        return
    document = yaml.safe_load(seeds.POLICIES[data[0] % len(seeds.POLICIES)])
    found = list(places(document))
    parent, key = found[data[1] % len(found)]
    value = data[3:].decode(errors="replace")
    if data[2] % 4 == 0 and isinstance(parent, dict):
        parent[value] = parent.pop(key)
    else:
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value) if data[2] % 4 == 1 else value
        parent[key] = value
    policy(json.dumps(document).encode())


def _present_values():
    for number, text in enumerate(seeds.POLICIES):
        for place, (parent, key) in enumerate(places(yaml.safe_load(text))):
            is_text = isinstance(value := parent[key], str)
            spelt = value if is_text else json.dumps(value)
            yield bytes([number, place, 2 if is_text else 1]) + spelt.encode()


TARGETS = {
    **{name: (exchange, examples) for name, examples in seeds.EXCHANGES.items()},
    "compression": (compression, [pack(b"ab" * 50) for pack in PACKERS.values()]),
    "streams": (streams, seeds.STREAMS),
    "policy": (policy, seeds.POLICIES),
    "policy-values": (policy_value, list(_present_values())),
    **DECODERS,
}
