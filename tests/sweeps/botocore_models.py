"""Every operation that botocore knows. Run as a program, it rewrites `aws_reads.txt`."""

import re
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

from botocore.loaders import Loader

import checkvalve.wire.protocols

LISTED = Path(checkvalve.wire.protocols.__file__).with_name("aws_reads.txt")
READ_NAME = re.compile(
    r"(Batch|Admin)?(Describe|Get|List|Head|Search|Lookup|Query|Retrieve)(?![a-z])"
)
# botocore marks some operations as read-only although they start, stop or run something.
_ACTS = re.compile(r"(Batch)?(Start|Stop|Execute)")
# A POST that hands out a credential for something else, or pays, is left to a person.
GRANTS = re.compile(
    r"Get\w*(Credentials|(Oauth2|OAuth|Payment|Access)Token\w*|ResourceApiKey|LoginUrl)"
)


class Operation(NamedTuple):
    model: str
    service: str  # as a signature names it
    host: str
    protocol: str
    name: str
    method: str
    uri: str
    parameters: tuple
    required: list  # of each such parameter, where it goes and under which name
    is_marked_read: bool

    @property
    def reads(self):
        return bool(
            READ_NAME.match(self.name) or (self.is_marked_read and not _ACTS.match(self.name))
        )

    @property
    def is_rest(self):
        return self.protocol.startswith("rest") and self.model != "s3"

    @property
    def template(self):
        return re.sub(r"\{[^}+]+\}", "{}", self.uri)

    @property
    def step(self):
        """A request for it, as a policy test would write one."""
        host = f"{self.host}.us-east-1.amazonaws.com"
        scope = f"AKIA/20270101/us-east-1/{self.service}/aws4_request"
        headers = {"Authorization": f"AWS4-HMAC-SHA256 Credential={scope}, Signature=0"}
        if self.protocol.startswith("rest"):
            target = re.sub(r"\{[^}]+\}", "a", self.uri)
            for location, name in self.required:
                if location == "querystring":
                    target += f"{'&' if '?' in target else '?'}{name}=1"
                elif location == "header":
                    headers[name] = "a"
            return {"call": f"{self.method} https://{host}{target}", "headers": headers}
        step = {"call": f"POST https://{host}/", "headers": headers}
        if self.protocol in ("query", "ec2"):
            return {**step, "form": {"Action": self.name}}
        headers["X-Amz-Target"] = f"Service.{self.name}"
        return {**step, "json": {}}

    def __str__(self):
        return f"{self.service}:{self.name}"


@cache
def operations():
    found = []
    for name in Loader().list_available_services("service-2"):
        model = Loader().load_service_model(name, "service-2")  # one loader would keep them all
        about, shapes = model["metadata"], model["shapes"]
        host = about["endpointPrefix"]
        where = name, about.get("signingName", host).lower(), host, about["protocol"]
        for called, entry in model["operations"].items():
            given = shapes.get(entry.get("input", {}).get("shape"), {})
            members = given.get("members", {})
            how = entry["http"]["method"], entry["http"]["requestUri"]
            needed = (members[name] for name in given.get("required", ()))
            required = [(it.get("location"), it.get("locationName")) for it in needed]
            is_read = entry.get("readonly", False)
            found.append(Operation(*where, called, *how, tuple(members), required, is_read))
    return found


def _may_be(read, write):
    """Whether a server could take a request that fits the read for the write."""
    (path, _, query), (other, _, other_query) = read.partition("?"), write.partition("?")
    if query and query != other_query:
        return False
    ours, theirs = path.strip("/").split("/"), other.strip("/").split("/")
    if len(ours) != len(theirs):
        return False
    for mine, its in zip(ours, theirs, strict=True):
        if "{" not in mine and "{" not in its and mine != its:
            return False
    # Smithy routes to the fixed segment, at the first place where only one of them has one.
    for mine, its in zip(ours, theirs, strict=True):
        if ("{" in mine) != ("{" in its):
            return "{" in mine
    return True


def posted_reads():
    posts = [o for o in operations() if o.is_rest and o.method == "POST"]
    reads, writes = defaultdict(set), defaultdict(set)
    for it in posts:
        is_plain = it.reads and not GRANTS.fullmatch(it.name) and it.service != "execute-api"
        (reads if is_plain else writes)[it.service].add(it.template)
    return {
        service: sorted(p for p in paths if not any(_may_be(p, w) for w in writes[service]))
        for service, paths in sorted(reads.items())
    }


if __name__ == "__main__":
    lines = (" ".join([service, *paths]) for service, paths in posted_reads().items() if paths)
    LISTED.write_text("\n".join(lines) + "\n")
