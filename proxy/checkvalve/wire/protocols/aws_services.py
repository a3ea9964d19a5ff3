"""Which AWS service a request is for, by its host and its signature."""

import re
from dataclasses import dataclass

from checkvalve.core.address import BaseUrl, plain_host
from checkvalve.core.http import Request
from checkvalve.wire.forms import Pairs

UNKNOWN = "unknown"

_DOMAINS = (
    *("amazonaws.com", "amazonaws.com.cn", "amazonaws.eu", "api.aws", "on.aws"),
    *("api.amazonwebservices.com.cn", "api.amazonwebservices.eu"),
    *("c2s.ic.gov", "api.aws.ic.gov", "sc2s.sgov.gov", "api.aws.scloud", "cloud.adc-e.uk"),
    *("api.cloud-aws.adc-e.uk", "csp.hci.ic.gov", "api.aws.hci.ic.gov"),
)
_AWS_HOST = re.compile(rf"(.+)\.(?:{'|'.join(map(re.escape, _DOMAINS))})")
# AWS's own API for OpenSearch Serverless. A collection is at ID.REGION.aoss, under the same name.
_AOSS_ITSELF = re.compile(r"aoss(-fips)?\.[a-z0-9-]+\.(amazonaws\.com|api\.aws)")
_PLACE = re.compile(r"[a-z]{2,4}(-[a-z]+)+-\d+|us-gov|dualstack|fips|global|vpce")
_S3_LABEL = re.compile(r"s3|s3-(?!control).+|s3express-.+")
_PRIVATE_LINK = re.compile(r"(^|\.)(bucket|accesspoint)\.vpce-[^.]+$")
_CREDENTIAL = re.compile(r"Credential=([^,\s]+)")
_SIGNED_HEADERS = re.compile(r"SignedHeaders=([^,\s]+)")
_SIGNING_NAMES = {
    **dict.fromkeys(("s3express", "s3-object-lambda", "s3-outposts"), "s3"),
    "queue": "sqs",
    "email": "ses",
    "bedrock-runtime": "bedrock",
    "compute-1": "compute",
}
# Behind these runs a customer's own code or database, which follows no convention of AWS's.
_HOSTED = {"execute-api", "appsync-api", "lambda-url", "elb", "compute", "es", "aoss", "neptune"}
_HOSTED |= {"appsync", "neptune-db"}
# These may not check a signature, so its word on the service counts for nothing.
_UNCHECKED = _HOSTED | {"cognito-idp", "cognito-identity", "sts", "oidc", "sso", "s3-control"}


@dataclass(frozen=True, slots=True)
class Service:
    name: str  # as in a signature's scope
    bucket: str  # if the host names one
    scopes: list[list[str]]  # of each signature: key id, region and service
    signed_headers: list[str]
    is_hosted: bool


def service_of(request: Request, query: Pairs) -> Service:
    signatures = " ".join(request.headers.getall("Authorization", ()))
    credentials = _CREDENTIAL.findall(signatures)
    credentials += [value for name, value in query if name == "X-Amz-Credential"]
    # KEY/DATE/REGION/SERVICE/aws4_request. A signature for several regions names none.
    scopes = [[p[0], *p[2:-1]] for text in credentials if len(p := text.split("/")) >= 4]
    signed = scopes[0][-1].lower() if scopes else ""
    signed = _SIGNING_NAMES.get(signed, signed)

    host = plain_host(BaseUrl.parse(request.origin).host)
    by_host, bucket = _read_host(host)
    if by_host and (by_host in _UNCHECKED or "s3" in (by_host, signed)):
        name = by_host
    else:
        name = signed or by_host or ("s3" if _is_old_s3_signature(signatures, query) else UNKNOWN)
    lists = _SIGNED_HEADERS.findall(signatures)
    lists += [value for name, value in query if name == "X-Amz-SignedHeaders"]
    is_hosted = name in _HOSTED and not _AOSS_ITSELF.fullmatch(host)
    return Service(name, bucket, scopes, ";".join(lists).lower().split(";"), is_hosted)


def _read_host(host: str) -> tuple[str, str]:
    """The service and the bucket, as far as the host names them."""
    if not (found := _AWS_HOST.fullmatch(host)):
        return "", host.rpartition(".s3.")[0]  # as other makers' object stores write it
    # From the right, since a bucket's name may hold any of these words.
    labels = found[1].split(".")
    while len(labels) > 1 and _PLACE.fullmatch(labels[-1]):
        labels.pop()
    label = labels.pop().removesuffix("-fips")
    if _S3_LABEL.fullmatch(label):
        return "s3", _PRIVATE_LINK.sub("", ".".join(labels))
    return _SIGNING_NAMES.get(label, label), ""


def _is_old_s3_signature(signatures: str, query: Pairs) -> bool:
    """It names no service, and boto3 still makes it for presigned URLs."""
    names = {name for name, _ in query}
    is_presigned = names >= {"AWSAccessKeyId", "Expires"} and "SignatureVersion" not in names
    return is_presigned or signatures.startswith("AWS ")
