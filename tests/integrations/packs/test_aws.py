"""The AWS pack, with boto3 as the agent and moto as AWS."""

import base64
import hashlib
import hmac
import io
import json
import os
import re
import struct
import uuid
import zlib
from urllib.parse import quote, unquote

import boto3
import pytest
from aiohttp import web
from botocore.config import Config
from botocore.exceptions import ClientError
from moto.server import ThreadedMotoServer

from checkvalve.policy.sources import pack_file
from tests.support.proxy import Proxy
from tests.support.upstream import Api

SECRET = "dummy-secret"
LAUNCH = {"ImageId": "ami-12345678", "InstanceType": "t3.micro", "MinCount": 1, "MaxCount": 1}


@pytest.fixture(scope="module")
def session():
    """One that knows nothing of the developer's own AWS settings."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("AWS_") or name.lower().endswith("_proxy"):
                patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        patch.setenv("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")
        yield boto3.Session("AKIADUMMY", SECRET, region_name="us-east-1")


class Aws:
    """The pack as shipped, but with no wait for a reviewer, before the server at `url`."""

    def __init__(self, session, folder, url, *args):
        text = pack_file("aws").read_text().replace("holds: {", "holds: {wait: 0s, ")
        (folder / "aws.yaml").write_text(text)
        self.proxy = Proxy(
            folder, {}, "--policies", folder / "aws.yaml", "--upstream", f"aws={url}", *args
        )
        self._session, self.url = session, url

    def direct(self, service):
        return self._session.client(service, endpoint_url=self.url)

    def client(self, service, **config):
        """With a key and run of its own. `attempts` has each request that it made."""
        through = self.proxy.about["proxy"].replace("://", f"://agent+{unique()}:-@")
        client = self._session.client(
            service,
            endpoint_url=self.url,
            aws_access_key_id=f"AKIA{uuid.uuid4().hex[:16].upper()}",
            aws_secret_access_key=SECRET,
            verify=str(self.proxy.home / "ca.pem"),
            config=Config(proxies={"http": through, "https": through}, **config),
        )
        client.attempts = []
        client.meta.events.register(
            "before-send", lambda request, **_: client.attempts.append(request)
        )
        return client


@pytest.fixture(scope="module")
def aws(session, tmp_path_factory):
    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    url = f"http://127.0.0.1:{moto.get_host_and_port()[1]}"
    served = Aws(session, tmp_path_factory.mktemp("moto"), url)
    with served.proxy:
        yield served
    moto.stop()


class EmptyReplies(Api):
    """boto3 takes a reply from S3 that is not XML for an error."""

    def _write(self, request, seen):
        self.effects.append(seen)
        return web.Response()


@pytest.fixture(scope="module")
def scripted_server(session, upstream_tls, tmp_path_factory):
    """Over TLS, as boto3 streams its uploads only then."""
    context, authority = upstream_tls
    with EmptyReplies(context) as api:
        served = Aws(session, tmp_path_factory.mktemp("own"), api.url, "--upstream-ca", authority)
        served.api = api
        with served.proxy:
            yield served


@pytest.fixture
def scripted(scripted_server):
    scripted_server.api.reset()
    return scripted_server


@pytest.fixture
def bucket(aws):
    aws.direct("s3").create_bucket(Bucket=(name := unique()))
    return name


def unique():
    return f"t{uuid.uuid4().hex[:12]}"


def refused(call, **params):
    """The code and message. boto3 must have made one attempt."""
    before = len(call.__self__.attempts)
    with pytest.raises(ClientError) as caught:
        call(**params)
    assert len(call.__self__.attempts) == before + 1
    error = caught.value.response["Error"]
    return error["Code"], error["Message"]


def held_id(call, **params):
    code, text = refused(call, **params)
    assert code == "CheckvalveHeld" and "This call has not run" in text, text
    return re.search(r"call (\S+)\)$", text)[1]


def keys_in(aws, bucket):
    return [o["Key"] for o in aws.direct("s3").list_objects_v2(Bucket=bucket).get("Contents", [])]


def new_table(dynamodb):
    dynamodb.create_table(
        TableName=(name := unique()),
        KeySchema=[{"AttributeName": "id", "KeyType": "HASH"}],
        AttributeDefinitions=[{"AttributeName": "id", "AttributeType": "S"}],
        BillingMode="PAY_PER_REQUEST",
    )
    return name


def test_a_launch_with_a_fresh_client_token_is_one_launch(aws):
    ec2, direct = aws.client("ec2"), aws.direct("ec2")

    def states():
        found = direct.describe_instances()["Reservations"]
        return [i["State"]["Name"] for r in found for i in r["Instances"]]

    first, again = (ec2.run_instances(**LAUNCH)["Instances"][0]["InstanceId"] for _ in range(2))
    assert ec2.attempts[0].body != ec2.attempts[1].body
    assert first == again and states() == ["running"]
    ec2.run_instances(**LAUNCH, ClientToken="the-second")
    held_id(ec2.run_instances, **LAUNCH | {"MaxCount": 50})
    held_id(ec2.run_instances, **LAUNCH | {"InstanceType": "p5.48xlarge"})

    call = held_id(ec2.terminate_instances, InstanceIds=[first])
    aws.proxy.decide("approve", call)
    assert states() == ["running", "running"]
    ec2.terminate_instances(InstanceIds=[first])
    assert states() == ["terminated", "running"]


def test_an_approval_is_one_pass_for_the_next_equal_call(aws, bucket):
    s3, direct = aws.client("s3"), aws.direct("s3")
    for key in ("a/b", "a//b"):
        direct.put_object(Bucket=bucket, Key=key, Body=b"x")
    call = held_id(s3.delete_object, Bucket=bucket, Key="a/b")
    assert held_id(s3.delete_object, Bucket=bucket, Key="a/b") == call
    assert aws.proxy.item(call)["args"] == {"bucket": bucket, "key": "a/b"}
    aws.proxy.decide("approve", call)
    assert held_id(s3.delete_object, Bucket=bucket, Key="a//b") != call
    assert keys_in(aws, bucket) == ["a//b", "a/b"]

    s3.delete_object(Bucket=bucket, Key="a/b")
    assert keys_in(aws, bucket) == ["a//b"]
    s3.put_object(Bucket=bucket, Key="a/b", Body=b"again")
    assert held_id(s3.delete_object, Bucket=bucket, Key="a/b") != call
    assert keys_in(aws, bucket) == ["a//b", "a/b"]


def test_an_approval_covers_a_retry_with_a_fresh_token_and_shows_no_secret(aws):
    secrets, name = aws.client("secretsmanager"), unique()
    for _ in range(2):
        secrets.create_secret(Name=name, SecretString="first")
    call = held_id(secrets.put_secret_value, SecretId=name, SecretString="hunter2")
    assert "hunter2" not in str(aws.proxy.item(call))
    aws.proxy.decide("approve", call)
    for _ in range(2):
        secrets.put_secret_value(SecretId=name, SecretString="hunter2")
    assert len(aws.direct("secretsmanager").list_secret_version_ids(SecretId=name)["Versions"]) == 2


def test_a_denial_reaches_the_agent_through_a_query_service(aws):
    iam, name = aws.client("iam"), unique()
    aws.direct("iam").create_user(UserName=name)
    aws.proxy.decide("deny", held_id(iam.delete_user, UserName=name), note="R&D <needs> it")
    code, text = refused(iam.delete_user, UserName=name)
    assert code == "CheckvalveDenied" and "R&D <needs> it" in text
    assert iam.get_user(UserName=name)["User"]["UserName"] == name


def test_items_are_counted_and_read_freely_but_not_deleted(aws):
    dynamodb = aws.client("dynamodb")
    table, key = new_table(dynamodb), {"id": {"S": "1"}}
    one = {"UpdateExpression": "ADD n :one", "ExpressionAttributeValues": {":one": {"N": "1"}}}
    dynamodb.batch_write_item(RequestItems={table: [{"PutRequest": {"Item": key}}]})
    for _ in range(3):
        dynamodb.update_item(TableName=table, Key=key, **one)
    held_id(dynamodb.batch_write_item, RequestItems={table: [{"DeleteRequest": {"Key": key}}]})
    delete = {"Delete": {"TableName": table, "Key": key}}
    held_id(dynamodb.transact_write_items, TransactItems=[delete])
    held_id(dynamodb.delete_table, TableName=table)
    assert dynamodb.get_item(TableName=table, Key=key)["Item"]["n"] == {"N": "3"}
    aws.direct("dynamodb").update_item(TableName=table, Key=key, **one)
    assert dynamodb.get_item(TableName=table, Key=key)["Item"]["n"] == {"N": "4"}


def test_a_queue_is_worked_as_usual_but_not_purged(aws):
    sqs = aws.client("sqs")
    queue = aws.direct("sqs").create_queue(QueueName=unique())["QueueUrl"]
    for _ in range(2):
        sqs.send_message(QueueUrl=queue, MessageBody="tick")
    held_id(sqs.purge_queue, QueueUrl=queue)
    got = [sqs.receive_message(QueueUrl=queue)["Messages"][0] for _ in range(2)]
    assert got[0]["MessageId"] != got[1]["MessageId"]
    sqs.delete_message(QueueUrl=queue, ReceiptHandle=got[0]["ReceiptHandle"])


def test_an_object_is_its_bytes_and_its_headers(aws, bucket):
    s3, direct = aws.client("s3"), aws.direct("s3")
    direct.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    put = {"Bucket": bucket, "Key": "k", "ContentType": "application/json"}
    for body in (b"{not json", b'{"a":1}', b'{"a": 1}', b'{"a": 1}'):
        s3.put_object(**put, Body=body)
    s3.put_object(**put, Body=b'{"a": 1}', Metadata={"by": "me"})
    held_id(s3.put_object, **put, Body=b'{"a": 1}', ACL="public-read")
    assert len(direct.list_object_versions(Bucket=bucket)["Versions"]) == 4


def test_uploads_in_parts_and_copies_pass_while_mass_deletion_and_sharing_wait(aws, bucket):
    s3 = aws.client("s3")
    upload = {"Bucket": bucket, "Key": "big"}
    upload["UploadId"] = s3.create_multipart_upload(**upload)["UploadId"]
    part = {"PartNumber": 1, "ETag": s3.upload_part(**upload, PartNumber=1, Body=b"x")["ETag"]}
    s3.complete_multipart_upload(**upload, MultipartUpload={"Parts": [part]})
    s3.copy_object(Bucket=bucket, Key="copy", CopySource=f"{bucket}/big")
    assert [item for item in aws.proxy.queue() if item["kind"] == "unknown"] == []

    both = {"Objects": [{"Key": "big"}, {"Key": "copy"}]}
    call = held_id(s3.delete_objects, Bucket=bucket, Delete=both)
    assert aws.proxy.item(call)["args"]["keys"] == ["big", "copy"]
    held_id(s3.put_bucket_policy, Bucket=bucket, Policy="{}")
    held_id(s3.put_object_acl, Bucket=bucket, Key="big", ACL="public-read")
    assert keys_in(aws, bucket) == ["big", "copy"]


def test_a_header_cannot_make_a_deletion_a_read(aws, bucket):
    s3 = aws.client("s3")
    aws.direct("s3").put_object(Bucket=bucket, Key="k", Body=b"x")
    s3.meta.events.register(
        "before-sign", lambda request, **_: request.headers.add_header("X-Amz-Target", "S3.GetIt")
    )
    assert refused(s3.delete_object, Bucket=bucket, Key="k")[0] == "CheckvalveInvalid"
    assert keys_in(aws, bucket) == ["k"]


@pytest.mark.parametrize(
    ("service", "operation", "params"),
    [
        ("lambda", "delete_function", {"FunctionName": "f"}),
        ("route53", "delete_hosted_zone", {"Id": "Z1"}),
        ("cloudwatch", "delete_alarms", {"AlarmNames": ["a"]}),
    ],
)
def test_other_families_of_service_raise_a_hold_too(scripted, service, operation, params):
    held_id(getattr(scripted.client(service), operation), **params)
    assert scripted.api.requests == []


def answer_in_turn(api, path, *replies):
    waiting = list(replies)

    async def handler(request):
        await request.read()
        status, body = waiting.pop(0)
        return web.Response(status=status, text=body, content_type="application/xml")

    api.handlers[path] = handler


def test_a_throttled_launch_is_sent_again(scripted):
    error = "<Response><Errors><Error><Code>RequestLimitExceeded</Code></Error></Errors></Response>"
    done = "<RunInstancesResponse><reservationId>r-1</reservationId></RunInstancesResponse>"
    answer_in_turn(scripted.api, "/", (503, error), (200, done))
    assert scripted.client("ec2").run_instances(**LAUNCH)["ReservationId"] == "r-1"
    assert len(scripted.api.requests) == 2


def test_a_launch_whose_reply_is_lost_is_not_sent_again(scripted):
    scripted.api.fail_next(after="drop")
    with pytest.raises(ClientError, match="CheckvalveUnknown"):
        scripted.client("ec2").run_instances(**LAUNCH)
    assert len(scripted.api.effects) == 1


def test_an_error_inside_a_200_is_not_replayed_as_a_success(scripted):
    done = "<CopyObjectResult><ETag>e</ETag></CopyObjectResult>"
    answer_in_turn(scripted.api, "/b/k", (200, "<Error><Code>SlowDown</Code></Error>"), (200, done))
    copied = scripted.client("s3").copy_object(Bucket="b", Key="k", CopySource="b/old")
    assert copied["CopyObjectResult"]["ETag"] == "e"
    assert len(scripted.api.requests) == 2


def signature_verifies(seen, *, is_s3=True):
    """Signature Version 4, worked out from what arrived."""
    path, _, query = seen.target.partition("?")
    params = {unquote(n): unquote(v) for n, _, v in (p.partition("=") for p in query.split("&"))}
    params.pop("", None)
    if signature := params.pop("X-Amz-Signature", None):
        credential, names = params["X-Amz-Credential"], params["X-Amz-SignedHeaders"]
        date, content = params["X-Amz-Date"], "UNSIGNED-PAYLOAD"
    else:
        credential, names, signature = re.findall(r"=([^,]+)", seen.header("Authorization"))
        date = seen.header("X-Amz-Date")
        content = seen.header("X-Amz-Content-Sha256") or hashlib.sha256(seen.body).hexdigest()
    canonical = [
        seen.method,
        path if is_s3 else quote(path),
        "&".join(f"{quote(n, safe='')}={quote(v, safe='')}" for n, v in sorted(params.items())),
        *(f"{name}:{' '.join(seen.header(name).split())}" for name in names.split(";")),
        "",
        names,
        content,
    ]
    scope = credential.partition("/")[2]
    digest = hashlib.sha256("\n".join(canonical).encode()).hexdigest()
    key = f"AWS4{SECRET}".encode()
    for part in (*scope.split("/"), f"AWS4-HMAC-SHA256\n{date}\n{scope}\n{digest}"):
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex() == signature


def unchunked(body):
    source, content = io.BytesIO(body), b""
    while size := int(source.readline(), 16):
        content += source.read(size)
        source.readline()
    return content


@pytest.mark.parametrize(("key", "size"), [("a b/c+d%2F//../é", 70_000), ("big", 17 * 2**20)])
def test_a_streamed_upload_keeps_its_signature(scripted, key, size):
    s3, content = scripted.client("s3"), base64.b64encode(os.urandom(size))[:size]
    for _ in range(2):
        s3.put_object(Bucket="b", Key=key, Body=io.BytesIO(content), Metadata={"note": "a  b"})
    (seen,) = scripted.api.effects
    assert s3.attempts[0].headers["Expect"] == b"100-continue"
    assert seen.header("Content-Encoding") == "aws-chunked"
    assert seen.target == f"/b/{quote(key)}"
    assert unchunked(seen.body) == content
    assert signature_verifies(seen)


def test_an_escaped_slash_keeps_its_signature_also_after_an_approval(scripted):
    eks = scripted.client("eks")
    params = {"resourceArn": "arn:aws:eks:us-east-1:1:cluster/a b", "tagKeys": ["x/y z"]}
    scripted.proxy.decide("approve", held_id(eks.untag_resource, **params))
    eks.untag_resource(**params)
    (seen,) = scripted.api.effects
    assert "cluster%2Fa%20b" in seen.path
    assert seen.header("Authorization") == eks.attempts[1].headers["Authorization"].decode()
    assert signature_verifies(seen, is_s3=False)
    seen.target = seen.target.replace("%2F", "/")
    assert not signature_verifies(seen, is_s3=False)


def test_two_presigned_urls_for_one_upload_are_one_upload(scripted):
    s3 = scripted.client("s3", signature_version="s3v4")
    scripted.proxy.upstreams = {"aws": scripted.url}
    browser = scripted.proxy.agent("proxy", key=None)
    for seconds in (60, 120):
        url = s3.generate_presigned_url("put_object", {"Bucket": "b", "Key": "a b"}, seconds)
        assert browser.put(url, content=b"x").status_code == 200
    (seen,) = scripted.api.effects
    assert signature_verifies(seen)


def test_listing_describing_and_polling_need_no_person(aws, scripted, bucket):
    waiting, name = (aws.proxy.queue(), scripted.proxy.queue()), unique()
    s3, ec2, sqs = (aws.client(service) for service in ("s3", "ec2", "sqs"))
    s3.put_object(Bucket=bucket, Key="a", Body=b"a")
    s3.get_waiter("object_exists").wait(Bucket=bucket, Key="a")
    pages = s3.get_paginator("list_objects_v2").paginate(Bucket=bucket)
    assert "a" in list(pages.search("Contents[].Key"))
    ids = [instance["InstanceId"] for instance in ec2.run_instances(**LAUNCH)["Instances"]]
    ec2.get_waiter("instance_running").wait(InstanceIds=ids)
    queue = aws.direct("sqs").create_queue(QueueName=name)["QueueUrl"]
    assert [sqs.receive_message(QueueUrl=queue).get("Messages") for _ in range(3)] == [None] * 3
    batch = scripted.client("batch")  # its reads are POSTs
    batch.list_jobs(jobQueue="q")
    for _ in range(3):
        batch.describe_jobs(jobs=["j"])
    assert [seen.path for seen in scripted.api.requests] == [
        "/v1/listjobs",
        *["/v1/describejobs"] * 3,
    ]
    assert (aws.proxy.queue(), scripted.proxy.queue()) == waiting


def frame(kind, payload):
    headers = b"".join(
        bytes([len(name)]) + name + b"\x07" + len(value).to_bytes(2) + value
        for name, value in ((b":message-type", b"event"), (b":event-type", kind))
    )
    body = json.dumps(payload).encode()
    data = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    data += zlib.crc32(data).to_bytes(4) + headers + body
    return data + zlib.crc32(data).to_bytes(4)


@pytest.mark.parametrize("way", ["converse-stream", "invoke-with-response-stream"])
def test_the_tokens_of_a_bedrock_stream_count(scripted, way):
    used = {"inputTokenCount": 1, "cacheWriteInputTokenCount": 49_999_998, "outputTokenCount": 1}
    chunk = base64.b64encode(json.dumps({"amazon-bedrock-invocationMetrics": used}).encode())

    async def stream(request):
        is_chunked = way.startswith("invoke")
        data = (
            frame(b"chunk", {"bytes": chunk.decode()})
            if is_chunked
            else frame(b"metadata", {"usage": {"totalTokens": 50_000_000}})
        )
        response = web.StreamResponse(
            headers={"Content-Type": "application/vnd.amazon.eventstream"}
        )
        await response.prepare(request)
        for piece in (data[:5], data[5:]):
            await response.write(piece)
        return response

    def ask():
        if way == "converse-stream":
            return list(bedrock.converse_stream(modelId="m")["stream"])
        return list(bedrock.invoke_model_with_response_stream(modelId="m", body=b"{}")["body"])

    scripted.api.handlers[f"/model/m/{way}"] = stream
    bedrock = scripted.client("bedrock-runtime")
    assert len(ask()) == 1
    with pytest.raises(ClientError, match="50000000 is used"):
        ask()
    assert len(scripted.api.requests) == 1
