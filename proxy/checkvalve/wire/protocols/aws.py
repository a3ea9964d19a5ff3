"""AWS calls, as `service:Operation`.

A request may name its operation only in the way that its service reads, and only once. Otherwise
`X-Amz-Target: X.Describe` on a DELETE would pass for a read. REST services other than S3 name none,
and go by their method: `lambda:DELETE`.
"""

import hashlib
import re
from collections.abc import Sequence
from typing import Any

from checkvalve.core.address import Segments, literal_segments, plain_segments
from checkvalve.core.call import Effect, Operation
from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Bounds, Reply, Request, media_type
from checkvalve.core.verdicts import Refusal
from checkvalve.policy.model import Api
from checkvalve.policy.routes import READ_METHODS
from checkvalve.wire.payload import FORM, MULTIPART, Payload, header_map, is_json
from checkvalve.wire.protocols import aws_reads, aws_s3
from checkvalve.wire.protocols.aws_errors import Shape, error_reply, proof_of
from checkvalve.wire.protocols.aws_services import UNKNOWN, Service, service_of
from checkvalve.wire.protocols.base import Message, Proof

# The services that read `Action`. AWS adds no more of them.
_ONLY_QUERY = {"autoscaling", "cloudformation", "cloudsearch", "ec2", "elasticache", "iam", "rds"}
_ONLY_QUERY |= {"elasticbeanstalk", "importexport", "redshift", "sdb", "sns", "sts"}
CALLED_BY_FORM = _ONLY_QUERY | {"elasticloadbalancing", "monitoring", "ses"}
_QUERY = CALLED_BY_FORM | {"sqs", UNKNOWN}
_REST_XML = ("cloudfront", "route53", "s3-control")
_OPERATION = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,127}")

_SIGNATURE = (
    *("X-Amz-Algorithm", "X-Amz-Credential", "X-Amz-Date", "X-Amz-Expires"),
    *("X-Amz-Security-Token", "X-Amz-Signature", "X-Amz-SignedHeaders"),
)
_OLD_S3_SIGNATURE = ("Signature", "Expires", "x-amz-security-token")
_MEANINGFUL_HEADER = re.compile(r"x-amzn?-.*|content-.*|if-.*|cache-control|expires")
_PASSING_HEADER = re.compile(
    r"authorization|host|date|user-agent|content-(length|md5)|amz-sdk-.*|trace(parent|state)|baggage"
    r"|x-amz-(date|content-sha256|(security|s3session)-token|user-agent)|x-amzn-trace-id"
)

# SDKs fill these with a new UUID on each call. Any other value was chosen to tell calls apart.
_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_TOKEN = (
    r"(?:x-(?:amzn?-)?)?client-?(?:request)?token|idempotencytoken|(?:creator|updater)requestid"
)
_OWN_TOKENS = {
    "cloudformation": "operationid",
    "elasticfilesystem": "creationtoken",
    "medialive": "requestid",
    "servicecatalog": "(?:execute|provision|terminate|update)token",
}
# In CBOR and XML, the value follows its name directly.
_TOKEN_IN_BYTES = re.compile(rf"({_TOKEN})(?:x\$|>){_UUID}".encode(), re.IGNORECASE)
# The body is the customer's own data, in which no SDK puts a token.
_OWN_DATA = re.compile(r"invocations/?$|/invoke[\w-]*/?$|^/topics/|/shadow$")


def detect(api: Api, segments: Segments, request: Request, payload: Payload) -> Message | None:
    """None if nothing says that this is a call to AWS."""
    message = AwsMessage(request, service_of(request, payload.query))
    try:
        message.read(api, segments, payload)
    except Unreadable as problem:
        message.problem = problem
    return message if message.operations or message.problem else None


class AwsMessage(Message):
    def __init__(self, request: Request, service: Service) -> None:
        self._request = request
        self._service = service
        self._shape: Shape = "query" if service.name in _REST_XML else "json"

    def read(self, api: Api, segments: Segments, payload: Payload) -> None:
        """Finds the operation, and the shape of its errors. Raises Unreadable."""
        request, service = self._request, self._service
        named = {} if service.is_hosted else self._names(segments, payload)
        self._choose_shape(named)
        if len({tuple(scope) for scope in service.scopes}) > 1:
            raise Unreadable("The request has two signatures that disagree.")
        if named:
            operation = Operation("aws", self._only_name(named, segments), "write", None)
            self._check_body(api, segments, payload, operation)
            self.operations = [operation]
        elif service.name == "s3":
            self.operations = aws_s3.operations(request, segments, payload.query, service.bucket)
        elif service.name in _ONLY_QUERY:
            payload.body()  # its own complaint says more
            raise Unreadable(f"A call to {service.name} needs an Action, in its query or form.")
        elif service.name != UNKNOWN:
            reads = request.method in READ_METHODS or aws_reads.is_read(service.name, request)
            effect: Effect = "read" if reads else "write"
            self.operations = [Operation("aws", f"{service.name}:{request.method}", effect, None)]

    def _names(self, segments: Segments, payload: Payload) -> dict[str, list[str]]:
        """Each way in which the request names an operation, with the names."""
        service, targets = self._service.name, self._request.headers.getall("X-Amz-Target", ())
        named = {"X-Amz-Target": [t.rpartition(".")[2] for v in targets for t in v.split(",")]}
        if service != "s3":
            if service in _QUERY or not segments:
                fields = (*payload.query, *payload.form)
                named["Action"] = [str(v) for n, v in fields if n.lower() == "action"]
            if len(segments) == 4 and (segments[0], segments[2]) == ("service", "operation"):
                named["the path"] = [segments[3]]
        return {way: names for way, names in named.items() if names}

    def _choose_shape(self, named: dict[str, list[str]]) -> None:
        service = self._service.name
        if service == "s3":
            self._shape = "s3"
        elif service in _ONLY_QUERY or "Action" in named:
            self._shape = "ec2" if service == "ec2" else "query"
        elif "the path" in named:
            self._shape = "cbor"
        # These throttle with 503, and only the body tells that from a fault.
        self.proves_by_body = self._shape in ("s3", "ec2", "query")

    def _only_name(self, named: dict[str, list[str]], segments: Segments) -> str:
        request, service = self._request, self._service.name
        names = {name for given in named.values() for name in given}
        if len(named) > 1 or len(names) > 1:
            raise Unreadable(f"The operation is named more than once, by {' and '.join(named)}.")
        (way,), (name,) = named, names
        if not _OPERATION.fullmatch(name):
            raise Unreadable(f"{name[:40]!r} is not the name of an operation.")
        at_endpoint = not segments or service == "sqs"  # a queue's URL is an endpoint too
        if way == "Action":
            fits = at_endpoint and service in _QUERY and request.method in ("GET", "POST")
        else:
            fits = (at_endpoint or way == "the path") and request.method == "POST"
            fits &= service != "s3" and service not in _ONLY_QUERY
        if not fits or literal_segments(request.path) != plain_segments(request.path):
            raise Unreadable(f"This request to {service} cannot name its operation by {way}.")
        return f"{service}:{name}"

    def _check_body(
        self, api: Api, segments: Segments, payload: Payload, operation: Operation
    ) -> None:
        """A body that cannot be read might name another operation, or hide what a rule tests."""
        request = self._request
        label = media_type(request.headers)
        if self._shape in ("ec2", "query"):
            if request.body and label != FORM:
                raise Unreadable("The body of a call with an Action must be a form.")
            payload.inputs({"args"})
        elif request.body and not is_json(label):
            for action, _ in api.action_router.find(request.method, segments, operation):
                if {"args", "body"} & {*action.reads, *(action.when.reads if action.when else ())}:
                    raise Unreadable("The policy tests this call's fields, so send them as JSON.")
                if action.when is None:
                    break

    def meaning(self, payload: Payload, ignore: Sequence[str]) -> Any:
        request, service = self._request, self._service
        # The engine compares paths without empty and dot segments, which may be part of a name.
        where = [service.scopes, request.path, self._headers()]
        if service.name == "s3":
            query = payload.query_meaning([*ignore, *_SIGNATURE, *_OLD_S3_SIGNATURE])
            return [where, query, aws_s3.body_meaning(request, payload)]
        if service.is_hosted or _OWN_DATA.search(request.path):
            return [where, payload.meaning([*ignore, *_SIGNATURE])]
        dropped = [*ignore, *_SIGNATURE, *self._fresh_tokens(payload)]
        label = media_type(request.headers)
        if isinstance(request.body, bytes) and not payload.form and not is_json(label):
            body, tokens = _TOKEN_IN_BYTES.subn(rb"\1", request.body)
            if tokens:
                return [where, payload.query_meaning(dropped), hashlib.sha256(body).hexdigest()]
        return [where, payload.meaning(dropped)]

    def _headers(self) -> list[list[str]]:
        headers = header_map(self._request.headers)
        if self._request.method == "POST" and media_type(self._request.headers) == MULTIPART:
            del headers["content-type"]  # its boundary is new each time
        return [
            [name, value]
            for name, value in sorted(headers.items())
            if (_MEANINGFUL_HEADER.fullmatch(name) or name in self._service.signed_headers)
            and not _PASSING_HEADER.fullmatch(name)
            and not self._is_fresh_token(name, value)
        ]

    def _fresh_tokens(self, payload: Payload) -> list[str]:
        fields = payload.inputs(())["args"]
        return [name for name, value in fields.items() if self._is_fresh_token(name, value)]

    def _is_fresh_token(self, name: str, value: Any) -> bool:
        if not isinstance(value, str) or not re.fullmatch(_UUID, value):
            return False
        if self.operations[0].name == "cloudformation:StopStackSetOperation":
            return False  # here the id says what to stop
        own = _OWN_TOKENS.get(self._service.name, _TOKEN)
        return bool(re.fullmatch(f"{_TOKEN}|{own}", name, re.IGNORECASE))

    def refusal(self, refusal: Refusal, text: str) -> Reply:
        return error_reply(self._shape, refusal, text)

    def proof(self, head: Reply, whole: Reply | None, bounds: Bounds) -> Proof:
        if self._service.is_hosted:
            return super().proof(head, whole, bounds)
        may_fail_late = self.operations[0].name in aws_s3.FAIL_LATE
        return proof_of(head, whole, bounds, may_fail_late=may_fail_late)
