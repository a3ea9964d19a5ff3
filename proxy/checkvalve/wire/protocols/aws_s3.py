"""S3, where the method, the path and a query parameter together name the operation."""

import hashlib
import re
from typing import Any
from urllib.parse import unquote
from xml.etree import ElementTree

from checkvalve.core.address import Segments, plain_segments
from checkvalve.core.call import Operation
from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Request
from checkvalve.policy.routes import READ_METHODS
from checkvalve.wire import forms
from checkvalve.wire.compression import encodings
from checkvalve.wire.jsontext import given_twice
from checkvalve.wire.payload import Payload, header_map

FAIL_LATE = ("s3:CopyObject", "s3:UploadPartCopy", "s3:CompleteMultipartUpload")

_Names = dict[str, dict[str, str]]  # by sub-resource, then by method


def _setting(name: str, *, deleted_as: str | None = None) -> dict[str, str]:
    names = {"GET": f"Get{name}", "PUT": f"Put{name}"}
    return names if deleted_as is None else {**names, "DELETE": f"Delete{deleted_as}"}


def _removable(name: str) -> dict[str, str]:
    return _setting(name, deleted_as=name)


def _metadata(name: str) -> dict[str, str]:
    return {"GET": f"Get{name}", "POST": f"Create{name}", "DELETE": f"Delete{name}"}


_OF_ACCOUNT: _Names = {"": {"GET": "ListBuckets"}}
_OF_BUCKET: _Names = {
    "": {
        "GET": "ListObjects",
        "HEAD": "HeadBucket",
        "PUT": "CreateBucket",
        "POST": "PostObject",
        "DELETE": "DeleteBucket",
    },
    "abac": _setting("BucketAbac"),
    "accelerate": _setting("BucketAccelerateConfiguration"),
    "acl": _setting("BucketAcl"),
    "analytics": _removable("BucketAnalyticsConfiguration"),
    "cors": _removable("BucketCors"),
    "default-storage-class": _setting("BucketDefaultStorageClass"),
    "delete": {"POST": "DeleteObjects"},
    "encryption": _removable("BucketEncryption"),
    "intelligent-tiering": _removable("BucketIntelligentTieringConfiguration"),
    "inventory": _removable("BucketInventoryConfiguration"),
    "lifecycle": _setting("BucketLifecycleConfiguration", deleted_as="BucketLifecycle"),
    "list-type": {"GET": "ListObjectsV2"},
    "location": {"GET": "GetBucketLocation"},
    "logging": _setting("BucketLogging"),
    "metadataConfiguration": _metadata("BucketMetadataConfiguration"),
    "metadataTable": _metadata("BucketMetadataTableConfiguration"),
    "metrics": _removable("BucketMetricsConfiguration"),
    "notification": _setting("BucketNotificationConfiguration"),
    "object-lock": _setting("ObjectLockConfiguration"),
    "ownershipControls": _removable("BucketOwnershipControls"),
    "policy": _removable("BucketPolicy"),
    "policyStatus": {"GET": "GetBucketPolicyStatus"},
    "publicAccessBlock": _removable("PublicAccessBlock"),
    "replication": _removable("BucketReplication"),
    "requestPayment": _setting("BucketRequestPayment"),
    "session": {"GET": "CreateSession"},
    "tagging": _removable("BucketTagging"),
    "uploads": {"GET": "ListMultipartUploads"},
    "versioning": _setting("BucketVersioning"),
    "versions": {"GET": "ListObjectVersions"},
    "website": _removable("BucketWebsite"),
}
_OF_OBJECT: _Names = {
    "": {"GET": "GetObject", "HEAD": "HeadObject", "PUT": "PutObject", "DELETE": "DeleteObject"},
    "acl": _setting("ObjectAcl"),
    "attributes": {"GET": "GetObjectAttributes"},
    "encryption": {"PUT": "UpdateObjectEncryption"},
    "legal-hold": _setting("ObjectLegalHold"),
    "renameObject": {"PUT": "RenameObject"},
    "restore": {"POST": "RestoreObject"},
    "retention": _setting("ObjectRetention"),
    "select": {"POST": "SelectObjectContent"},
    "tagging": _removable("ObjectTagging"),
    "torrent": {"GET": "GetObjectTorrent"},
    "uploadId": {
        "GET": "ListParts",
        "PUT": "UploadPart",
        "POST": "CompleteMultipartUpload",
        "DELETE": "AbortMultipartUpload",
    },
    "uploads": {"POST": "CreateMultipartUpload"},
}
_COPYING = {"PutObject": "CopyObject", "UploadPart": "UploadPartCopy"}
_UPLOADS = ("PutObject", "PostObject", "UploadPart")
_PARAMETERS = ("id", "partNumber", "prefix", "uploadId", "versionId")
_OPTIONS = {
    "x-amz-acl": "acl",
    "x-amz-copy-source": "copySource",
    "x-amz-object-ownership": "ownership",
    "x-amz-server-side-encryption-customer-algorithm": "customerEncryption",
    "x-amz-website-redirect-location": "redirect",
}
_HARMLESS = re.compile(r"x-.*|content-.*|select-type|awsaccesskeyid|signature|expires", re.I)
_CHUNK_HEAD = re.compile(rb"([0-9a-fA-F]{1,16})(?:;chunk-signature=[^\r\n]*)?\r\n")
_TRAILER_SIGNATURE = re.compile(rb"x-amz-trailer-signature:[^\r\n]*")


def operations(
    request: Request, segments: Segments, query: forms.Pairs, bucket: str
) -> list[Operation]:
    """`bucket` is the one that the host names, if any. Raises Unreadable."""
    bucket, key = _address(request.path, segments, bucket)
    table = _OF_OBJECT if key else _OF_BUCKET if bucket else _OF_ACCOUNT
    method, given = request.method, sorted({name for name, _ in query})
    chosen = [name for name in given if name and method in table.get(name, ())]
    if len(chosen) > 1:
        raise Unreadable(f"The request names two S3 operations: ?{chosen[0]} and ?{chosen[1]}.")
    name = table[chosen[0] if chosen else ""].get(method, method)
    args: dict[str, Any] = {"bucket": bucket, "key": key, **_options(request, query)}
    if "copySource" in args:
        name = _COPYING.get(name, name)
    if method in READ_METHODS:
        return [Operation("aws", f"s3:{name}", "read", args)]

    strange = [n for n in given if n not in (*chosen, *_PARAMETERS) and not _HARMLESS.fullmatch(n)]
    if name == "DeleteObjects":
        args["keys"] = _keys(_document(request))
    elif request.body and name not in _UPLOADS and not strange:
        args["document"] = _document(request)
    found = [Operation("aws", f"s3:{name}", "write", args)]
    if strange:
        # S3 may ignore it, or know it as a newer operation, so both readings must be allowed.
        label = f"an S3 {method} with the parameter {strange[0][:40]!r}"
        found.append(Operation("aws", "", "write", args, label=label))
    return found


def _address(path: str, segments: Segments, bucket: str) -> tuple[str, str]:
    """From the path as sent, since `a//b`, `a/./b` and `a/b/` are three keys."""
    in_base = len(plain_segments(path)) - len(segments)
    rest = "/".join(path.split("/")[1 + in_base :])
    if not bucket:
        bucket, _, rest = rest.partition("/")
        bucket = unquote(bucket, errors="surrogateescape")
        if (rest and not bucket) or "/" in bucket or bucket in (".", ".."):
            raise Unreadable("The path does not start with a bucket's name.")
    return bucket, unquote(rest, errors="surrogateescape")


def _options(request: Request, query: forms.Pairs) -> dict[str, Any]:
    """A presigned URL carries in its query what is otherwise a header."""
    pairs = [*header_map(request.headers).items(), *((n.lower(), v) for n, v in query)]
    found = [(_OPTIONS[name], value) for name, value in pairs if name in _OPTIONS]
    found += [(name, value) for name, value in query if name in _PARAMETERS]
    options: dict[str, Any] = {}
    for name, value in found:
        if options.setdefault(name, value) != value:
            raise given_twice(name)
    if grants := [f"{name}: {value}" for name, value in pairs if name.startswith("x-amz-grant-")]:
        options["grants"] = sorted(grants)
    if locks := [f"{name}: {value}" for name, value in pairs if _locks(name, value)]:
        options["locks"] = sorted(locks)
    return options


def _locks(name: str, value: str) -> bool:
    is_lock = name.startswith(("x-amz-object-lock-", "x-amz-bucket-object-lock-"))
    return is_lock and value.lower() not in ("false", "off")


def _document(request: Request) -> str:
    if not isinstance(request.body, bytes) or set(encodings(request.headers)) - {"aws-chunked"}:
        raise Unreadable("The request's document is compressed or too large to be read.")
    return forms.decode_text(_content(request, request.body)[0], "utf-8")


def _keys(document: str) -> list[str]:
    if "<!" in document:  # entities, comments and CDATA, which parsers treat differently
        raise Unreadable("The list of objects must be plain XML, with no declarations.")
    try:
        root = ElementTree.fromstring(document)
    except (ElementTree.ParseError, ValueError):
        raise Unreadable("The list of objects is not valid XML.") from None
    return ["".join(key.itertext()) for key in root.iterfind(".//{*}Key")]


def _content(request: Request, body: bytes) -> tuple[bytes, bytes]:
    """The body and its trailer, without the frames and signatures of `aws-chunked`."""
    if not request.headers.get("X-Amz-Content-Sha256", "").startswith("STREAMING-"):
        return body, b""
    content, at = bytearray(), 0
    while head := _CHUNK_HEAD.match(body, at):
        if not (size := int(head[1], 16)):
            return bytes(content), _TRAILER_SIGNATURE.sub(b"", body[head.end() :]).strip()
        content += body[head.end() : head.end() + size]
        at = min(head.end() + size + 2, len(body))
    raise Unreadable("The body is not valid aws-chunked.")


def body_meaning(request: Request, payload: Payload) -> Any:
    """An object is its bytes: two spellings of the same JSON are two objects."""
    if isinstance(request.body, bytes) and not (payload.form and request.method == "POST"):
        return [hashlib.sha256(part).hexdigest() for part in _content(request, request.body)]
    return payload.meaning([name for name, _ in payload.query])
