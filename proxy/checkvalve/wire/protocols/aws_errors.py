"""AWS's error shapes: ours for a refusal, and what the service's own say about a write."""

import json
import re
from typing import Literal
from xml.sax.saxutils import escape

from checkvalve.core.http import Bounds, Headers, Reply
from checkvalve.core.lifecycle import State
from checkvalve.core.values import printable
from checkvalve.core.verdicts import Refusal
from checkvalve.wire.compression import decompress
from checkvalve.wire.protocols.base import Proof, status_proof

Shape = Literal["json", "cbor", "s3", "ec2", "query"]

_XML = {
    "s3": "<Error>{}</Error>",
    "ec2": "<Response><Errors><Error>{}</Error></Errors><RequestID/></Response>",
    "query": "<ErrorResponse><Error><Type>Sender</Type>{}</Error></ErrorResponse>",
}
_CODE = re.compile(rb'<Code>([\w.]+)</Code>|"__type"\s*:\s*"(?:[^"#]*#)?([\w.]+)')
_ERROR_DOCUMENT = re.compile(rb"\s*(<\?xml[^>]*>)?\s*<Error[\s>]")
_THROTTLED = re.compile(r"SlowDown|RequestLimitExceeded|TooManyRequests\w*|\w*Throttl\w*")
_SERVER_FAULTS = ("", "InternalError", "ServiceUnavailable")


def error_reply(shape: Shape, refusal: Refusal, text: str) -> Reply:
    # Not one of AWS's own codes, which SDKs would retry or take for a sign of the wrong region.
    code, text = f"Checkvalve{refusal.verdict.title()}", printable(text)
    headers = Headers({"Cache-Control": "no-store", "X-Amzn-ErrorType": code})
    if shape == "json":
        headers["Content-Type"] = "application/json"
        body = json.dumps({"__type": code, "message": text}).encode()
    elif shape == "cbor":
        headers.update({"Content-Type": "application/cbor", "Smithy-Protocol": "rpc-v2-cbor"})
        texts = [part.encode() for part in ("__type", code, "message", text)]
        # A map of two entries; each text comes after its length.
        body = b"\xa2" + b"".join(b"\x7a" + len(part).to_bytes(4) + part for part in texts)
    else:
        headers["Content-Type"] = "application/xml"
        body = _XML[shape].format(f"<Code>{code}</Code><Message>{escape(text)}</Message>").encode()
    return Reply(refusal.status, headers, body)


def proof_of(head: Reply, whole: Reply | None, bounds: Bounds, *, may_fail_late: bool) -> Proof:
    """With `may_fail_late`, the service answers 200 at once and the result when it has one."""
    if 300 <= head.status < 400:
        return Proof(State.FAILED, "the call belongs at another endpoint")
    is_late = may_fail_late and head.status == 200
    if head.status < 500 and not is_late:
        return status_proof(head.status)
    body = decompress(whole.body, whole.headers, bounds.size) if whole else b""
    if is_late and not _ERROR_DOCUMENT.match(body):
        has_result = body.rstrip().endswith((b"Result>", b"Response>"))
        return Proof(State.APPLIED) if has_result else Proof(State.UNKNOWN, "it held no result")
    found = _CODE.search(body)
    code = (found[1] or found[2]).decode() if found else ""
    code = (code or head.headers.get("X-Amzn-ErrorType", "").partition(":")[0])[:100]
    had_no_effect = _THROTTLED.fullmatch(code) or (is_late and code not in _SERVER_FAULTS)
    return Proof(State.FAILED if had_no_effect else State.UNKNOWN, code and f"the error {code}")
