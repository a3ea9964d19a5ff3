"""How a request to AWS is read. Nothing is sent."""

import json
import uuid

import botocore.session
import pytest
from botocore.parsers import create_parser

from checkvalve.core.address import plain_segments
from checkvalve.core.http import Bounds, Headers, Reply, Request
from checkvalve.core.lifecycle import State
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine.request.routing import find_route
from checkvalve.policy.loader import load
from checkvalve.policy.sources import read_sources
from checkvalve.wire.payload import FORM, Payload
from checkvalve.wire.protocols.detect import detect

PACK = read_sources([], ["aws"])
API = load(PACK).apis["aws"]
JSON = "application/x-amz-json-1.0"
CBOR = "POST /service/Granite/operation/DeleteAlarms"


def read(service, line, body="", headers=(), host=None, region="us-east-1"):
    """The message and its payload. With no `service`, the request is unsigned."""
    method, target = line.split()
    headers = Headers(headers)
    if service:
        scope = f"AKIA/20260101/{region}/{service}/aws4_request"
        headers["Authorization"] = f"AWS4-HMAC-SHA256 Credential={scope}, Signature={uuid.uuid4()}"
    origin = f"https://{host}.amazonaws.com" if host else "http://127.0.0.1:1"
    request = Request(method, origin, target, headers, body.encode("latin-1"))
    payload = Payload(request, Bounds())
    return detect(API, plain_segments(request.path), request, payload, Bounds()), payload


def form(service, body, line="POST /", **options):
    return read(service, line, body, {"Content-Type": FORM}, **options)


def rpc(service, target, fields=None, line="POST /", kind=JSON, **options):
    headers = {"Content-Type": kind, "X-Amz-Target": target}
    return read(service, line, json.dumps(fields or {}), headers, **options)


def meaning(found):
    message, payload = found
    assert message.problem is None
    return message.meaning(payload, ())


@pytest.mark.parametrize(
    ("found", "name", "effect"),
    [
        (read("ec2", "GET /?Action=TerminateInstances"), "ec2:TerminateInstances", "write"),
        (form("sqs", "Action=PurgeQueue", "POST /1/q"), "sqs:PurgeQueue", "write"),
        (form(None, "Action=AssumeRole", host="sts.eu-west-1"), "sts:AssumeRole", "write"),
        (read("monitoring", CBOR, "\xa0"), "monitoring:DeleteAlarms", "write"),
        (rpc("sqs", "X.DeleteUser", host="cognito-idp"), "cognito-idp:DeleteUser", "write"),
        (rpc("sqs", "X.Describe", host="a.execute-api.us-east-1"), "execute-api:POST", "write"),
        (read("lambda", "DELETE /functions/f?Action=GetIt"), "lambda:DELETE", "write"),
        (read("lambda", "GET /functions"), "lambda:GET", "read"),
        (read("s3", "DELETE /b/k?Action=Get&x-id=GetObject&select"), "s3:DeleteObject", "write"),
        (read(None, "DELETE /b/k?AWSAccessKeyId=A&Expires=1"), "s3:DeleteObject", "write"),
        (
            read("s3", "DELETE /v1/jobs/j", host="1.s3-control.us-east-1"),
            "s3-control:DELETE",
            "write",
        ),
    ],
)
def test_the_operation(found, name, effect):
    assert (found[0].operations[0].name, found[0].operations[0].effect) == (name, effect)


@pytest.mark.parametrize(
    "found",
    [
        form("ec2", "Action=TerminateInstances", "POST /?Action=DescribeInstances"),
        form("ec2", "Action=DescribeInstances&action=TerminateInstances"),
        read("ec2", "POST /?Action=DescribeTags", "Action=DeleteTags", {"Content-Type": "a/b"}),
        rpc("ec2", "X.DescribeInstances"),
        rpc("sqs", "X.ListQueues", line="POST /?Action=DeleteQueue"),
        rpc("monitoring", "X.DescribeAlarms", line=CBOR),
        rpc("dynamodb", "X.DeleteTable, X.GetItem"),
        rpc("lambda", "X.GetIt", line="POST /functions/f/invocations"),
        rpc("iotdata", "X.GetIt", line="POST /topics/.."),
        rpc("dynamodb", "X.BatchWriteItem", kind="application/x-amz-cbor-1.1"),
        read("ses", "DELETE /v2/email/identities/a?Action=GetIt"),
        read("dynamodb", "GET /?Action=DeleteTable"),
        read("s3", "PUT /b?acl&policy"),
        read("s3", "DELETE /b%2Fk"),
        read("s3", "PUT /b/k?x-amz-acl=public-read", "", {"X-Amz-Acl": "private"}),
        read("s3", "POST /b?delete", "<!DOCTYPE a [<!ENTITY k 'k'>]><Key>&k;</Key>"),
        read("s3", "GET /b?X-Amz-Credential=AKIA/20260101/us-east-1/ec2/aws4_request"),
    ],
)
def test_a_request_that_can_be_read_in_two_ways_is_invalid(found):
    assert found[0].problem


def test_an_unknown_s3_parameter_is_also_an_unmatched_write():
    message, _ = read("s3", "PUT /b/k?newer")
    assert [operation.name for operation in message.operations] == ["s3:PutObject", ""]


def test_s3_operations_have_the_names_that_the_sdk_gives_them():
    model = botocore.session.Session().get_service_model("s3")
    extra = {"AbortMultipartUpload": "?uploadId=1", "UploadPart": "?uploadId=1&partNumber=1"}
    others = ("Copy", "CompleteMultipartUpload", "Annotation", "Metadata", "WriteGetObject")
    for name in model.operation_names:
        operation = model.operation_model(name)
        method, uri = operation.http["method"], operation.http["requestUri"]
        if method in ("GET", "HEAD") or operation.deprecated or any(o in name for o in others):
            continue
        target = uri.replace("{Bucket}", "b").replace("{Key+}", "k") + extra.get(name, "")
        message, _ = read("s3", f"{method} {target}", "<Delete/>")
        names = [found.name for found in message.operations]
        assert names == [f"s3:{name}"] or names[-1] == ""  # one that is newer than our table


@pytest.mark.parametrize(
    ("host", "path"),
    [
        ("s3", "/my.s3.ec2/a//%2F"),
        ("my.s3.ec2.s3.dualstack.eu-west-1", "/a//%2F"),
        ("my.s3.ec2.s3-us-west-2", "/a//%2F"),
        ("bucket.vpce-1a-2b.s3.us-east-1.vpce", "/my.s3.ec2/a//%2F"),
    ],
)
def test_the_bucket_is_in_the_host_or_the_path(host, path):
    (operation,) = read(None, f"DELETE {path}", host=host)[0].operations
    assert operation.args == {"bucket": "my.s3.ec2", "key": "a///"}


def chunked(content):
    body = f"{len(content):x};chunk-signature={uuid.uuid4().hex}\r\n{content}\r\n"
    body += f"0;chunk-signature={uuid.uuid4().hex}\r\n\r\n"
    return read("s3", "PUT /b/k", body, {"X-Amz-Content-Sha256": "STREAMING-AWS4"})


@pytest.mark.parametrize(
    "attempt",
    [
        chunked,
        lambda x: rpc("ecs", "X.RunTask", {"clientToken": str(uuid.uuid4()), "count": x}),
        lambda x: rpc("ecs", "X.RunTask", {"clientToken": x}),
        lambda x: read("eks", f"DELETE /clusters/{x}?clientToken={uuid.uuid4()}"),
        lambda x: read("deadline", f"POST /{x}", "", {"X-Amz-Client-Token": str(uuid.uuid4())}),
        lambda x: read("monitoring", CBOR, f"\xa2kClientTokenx${uuid.uuid4()}aNa{x}"),
        lambda x: form("sns", "Action=Publish", region=f"us-east-{x}"),
        lambda x: read("s3", "PUT /b/k", "", {"X-Amz-Copy-Source": x}),
        lambda x: read("s3", "PUT /b/k", "", {"If-Match": x}),
        lambda x: read("s3", f"DELETE /b/k?versionId={x}&X-Amz-Signature={uuid.uuid4()}"),
    ],
)
def test_retries_are_equal_and_other_calls_are_not(attempt):
    assert meaning(attempt("1")) == meaning(attempt("1")) != meaning(attempt("2"))


def test_a_token_in_a_functions_own_payload_is_data():
    def invoke():
        body = json.dumps({"clientToken": str(uuid.uuid4())})
        return read("lambda", "POST /2015-03-31/functions/f/invocations", body)

    assert meaning(invoke()) != meaning(invoke())


@pytest.mark.parametrize(
    ("protocol", "found"),
    [
        ("json", rpc("dynamodb", "X.DeleteTable")),
        ("rest-json", read("lambda", "DELETE /f")),
        ("rest-xml", read("s3", "DELETE /b")),
        ("rest-xml", read("route53", "DELETE /z")),
        ("ec2", form("ec2", "Action=A&Action=B")),
        ("query", form("iam", "Action=DeleteUser")),
        ("smithy-rpc-v2-cbor", read("monitoring", CBOR)),
    ],
)
def test_the_sdk_reads_a_refusal(protocol, found):
    reply = found[0].refusal(Refusal(Verdict.HELD, ""), "<a> & é\0")
    headers = {name.lower(): value for name, value in reply.headers.items()}
    response = {"status_code": reply.status, "headers": headers, "body": reply.body}
    error = create_parser(protocol).parse(response, None)["Error"]
    assert (error["Code"], error["Message"]) == ("CheckvalveHeld", "<a> & é\\x00")


@pytest.mark.parametrize(
    ("status", "body", "state"),
    [
        (200, " \n<CompleteMultipartUploadResult></CompleteMultipartUploadResult>", State.APPLIED),
        (200, '<?xml version="1.0"?>\n <Error><Code>InvalidPart</Code></Error>', State.FAILED),
        (200, "<Error><Code>InternalError</Code></Error>", State.UNKNOWN),
        (200, "  ", State.UNKNOWN),
        (301, "<Error><Code>PermanentRedirect</Code></Error>", State.FAILED),
        (503, "<Error><Code>SlowDown</Code></Error>", State.FAILED),
        (503, "<Error><Code>ServiceUnavailable</Code></Error>", State.UNKNOWN),
    ],
)
def test_what_a_reply_proves(status, body, state):
    reply = Reply(status, Headers(), body.encode())
    assert read("s3", "POST /b/k?uploadId=1")[0].proof(reply, reply, Bounds()).state is state


def test_a_replaced_upstream_blocks_the_wildcard_hosts_and_names_the_new_one():
    request = Request("POST", "https://ec2.eu-west-1.amazonaws.com", "/", Headers())
    with pytest.raises(Refusal, match=r"now at http://127\.0\.0\.1:1"):
        find_route(load(PACK, {"aws": "http://127.0.0.1:1"}), request)
