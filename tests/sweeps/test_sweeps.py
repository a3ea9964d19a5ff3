"""Each pack against every operation and host that its vendor's SDK or description knows."""

import json
import re
from functools import cache
from pathlib import Path

import graphql
import pytest
import yaml
from botocore.loaders import Loader
from click.testing import CliRunner

from checkvalve.cli import cli
from checkvalve.policy.sources import pack_file
from tests.sweeps import botocore_models, github_schemas, sdk_calls
from tests.sweeps.judging import fates, is_guarded

HERE = Path(__file__).parent
SORTED = yaml.safe_load((HERE / "parameters.yaml").read_text())
OPERATIONS = {
    "stripe": sdk_calls.stripe_calls,
    "github": lambda: github_schemas.rest()[0] + github_schemas.mutations(),
    "slack": sdk_calls.slack_calls,
    "aws": botocore_models.operations,
    "openai": lambda: sdk_calls.model_calls("openai"),
    "anthropic": lambda: sdk_calls.model_calls("anthropic"),
}
every_pack = pytest.mark.parametrize("pack", OPERATIONS)

_READING_NAME = re.compile(
    r"(get|list|retrieve|search|count|check|render|create_preview)($|[-_])|validate_"
)
_READING_WORD = re.compile(
    r"(Gets?|Lists?|Retrieves?|Fetch(es)?|Search(es)?|Returns?|Finds?|Look ?up|Checks?)\b"
)
# Reads by their names, which do not pass.
HELD_READS = {
    "aws": (
        # These hand out a credential for something else, or pay.
        r".*:Get\w*(Credentials|Token\w*|ResourceApiKey|LoginUrl|AuthenticationUrl|AccessDetails)",
        # A customer's own API is signed under this name too.
        r"execute-api:.*",
        # A write of the same service has the same path.
        r"lex:ListImports|context:TraverseAgentContext",
        # REST calls to a service that otherwise takes only an Action.
        r"iam:GetRequestAuthorization\w+|sdb:(GetExport|ListExports)|cloudsearch:(Search|Suggest)",
        # A GET that lets data flow to a new address.
        r"iot:ConfirmTopicRuleDestination",
    )
}
# Writes by their names or methods, which pass as reads.
PASSED_AS_READS = {
    "stripe": "",
    "github": "POST /(app/installations/.*/access_tokens|.*/releases/generate-notes)",
    "slack": r"POST /(oauth\..*access|openid.connect.token|tooling.tokens.rotate|rtm\..*"
    r"|apps.connections.open|apps.manifest.export|migration.exchange)",
    "aws": r"bedrock:(Rerank|ApplyGuardrail|Converse.*|InvokeModel.*)"
    r"|cloudformation:ValidateTemplate"
    r"|dynamodb:(Scan|TransactGetItems)|ecr:BatchCheckLayerAvailability|iam:Simulate.*"
    r"|kms:(Decrypt|Encrypt|GenerateDataKey.*|Verify)|logs:(FilterLogEvents|St(art|op)Query)"
    r"|s3:SelectObjectContent|sqs:ReceiveMessage|sso-oauth:CreateToken.*|sts:AssumeRole.*",
    "openai": "POST /(audio/(speech|trans.*)|images/.*|(chat/)?completions|responses(/.*)?"
    "|embeddings|moderations|decisions|content_provenance_checks|fine_tuning/.*/validate)",
    "anthropic": "POST /v1/messages",
}
NOT_GUARDED = {
    "localhost:8000": "DynamoDB Local",
    "app.slack.com": "pages for a browser",
    "auth.openai.com": "only signs in",
    "mtls.auth.openai.com": "only signs in",
    "docs.anthropic.com": "documentation",
    "platform.claude.com": "documentation",
}


@cache
def swept(pack):
    operations = OPERATIONS[pack]()
    return list(zip(operations, fates(pack, [it.step for it in operations]), strict=True))


def is_read(pack, operation):
    """By the vendor's word for it: its method, its name or its description."""
    if pack == "aws":
        return operation.reads or operation.method in ("GET", "HEAD")
    if pack == "slack":
        last = operation.path.rpartition(".")[2]
        by_name = re.match(r"get|list|info|history|replies|lookup|search|validate|test", last)
        return bool(by_name or _READING_WORD.match(operation.about))
    return operation.method == "GET" or bool(_READING_NAME.match(operation.name))


@every_pack
def test_reads_pass(pack):
    known = re.compile("|".join(HELD_READS.get(pack, ())))
    held = [str(it) for it, fate in swept(pack) if is_read(pack, it) and not fate.reads]
    assert [name for name in held if not known.fullmatch(name)] == []


@every_pack
def test_no_write_passes_as_a_read(pack):
    passed = [str(it) for it, fate in swept(pack) if fate.reads and not is_read(pack, it)]
    assert [name for name in passed if not re.fullmatch(PASSED_AS_READS[pack], name)] == []


@every_pack
def test_the_manual_has_the_share_of_reads(pack):
    passing = [fate.reads for it, fate in swept(pack) if is_read(pack, it)]
    manual = (HERE.parents[1] / "docs/packs.md").read_text()
    row = re.search(rf"^\| `{pack}` \|[^|]*\| ([\d,]+ of [\d,]+)", manual, re.MULTILINE)
    assert (row and row[1]) == f"{sum(passing):,} of {len(passing):,}"


def _merged(step, more):
    both = step.keys() & more.keys()
    return step | more | {k: _merged(step[k], more[k]) for k in both if type(step[k]) is dict}


def _probes(entry):
    (body,) = entry["call"].keys() & {"json", "args"} if "flags" in entry else [None]
    flags = {name: {body: {name: True}} for name in entry.get("flags", "").split()}
    return {
        name: _merged(entry["call"], more) for name, more in (flags | entry.get("with", {})).items()
    }


@every_pack
def test_each_parameter_of_a_write_that_passes_is_harmless_or_held(pack):
    about, entries = SORTED[pack], SORTED[pack].get("held", [])
    known = set(about.get("accepted", ()))
    for entry, fate in zip(entries, fates(pack, [e["call"] for e in entries]), strict=True):
        known |= {f"{fate.action} {name}" for name in _probes(entry)}
    harmless = about["harmless"].split()
    passing = [(it, fate.action) for it, fate in swept(pack) if fate.may_pass and not fate.reads]
    assert passing
    assert [
        f"{it} {name}"
        for it, action in passing
        for name in it.parameters
        if name not in harmless and f"{action} {name}" not in known
    ] == []


@pytest.mark.parametrize("pack", [pack for pack in SORTED if "held" in SORTED[pack]])
def test_what_is_said_to_be_held_is_held_for_that_parameter(pack, tmp_path):
    about, tests = SORTED[pack], {}
    for entry in about["held"]:
        steps = [{**step, "expect": "held"} for step in _probes(entry).values()]
        tests[entry["call"]["call"]] = [*about.get("first", ()), *steps, entry["call"]]
    file = tmp_path / "probes.test.yaml"
    file.write_text(json.dumps({"upstream": about.get("upstream", {}), "tests": tests}))
    result = CliRunner().invoke(cli, ["test", "--policies", str(pack_file(pack)), str(file)])
    assert result.exit_code == 0, result.output
    assert f"{len(about['held'])} passed" in result.output


def _urls(package, files, domain):
    root = sdk_calls.folder(package)
    texts = (file.read_text() for pattern in files for file in root.glob(pattern))
    found = re.compile(rf"https://(?:[a-z0-9-]+\.)*{domain}(?:/v1\b|/api/)?")
    return {url for text in texts for url in found.findall(text)}


def _aws_hosts():
    for partition in Loader().load_data("partitions")["partitions"]:
        for suffix in ("dnsSuffix", "dualStackDnsSuffix"):
            yield f"https://ec2.a-region-1.{partition['outputs'][suffix]}"
    for partition in Loader().load_data("endpoints")["partitions"]:
        for service in partition["services"].values():
            for endpoint in service["endpoints"].values():
                variants = (endpoint, *endpoint.get("variants", ()))
                yield from (f"https://{it['hostname']}" for it in variants if "hostname" in it)


def _slack_hosts():
    client = (HERE.parent / "node/node_modules/@slack/web-api/dist/WebClient.js").read_text()
    urls = _urls("slack_sdk", ["**/*.py"], r"slack(?:-gov)?\.com") - {"https://slack.com"}
    urls |= set(re.findall(r"slackApiUrl = '(.*?)'", client))
    return {
        url.replace("api.slack.com", "api.slack.com/api") if url.endswith("com") else url
        for url in urls
    }


HOSTS = {
    "stripe": lambda: {*_urls("stripe", ["__init__.py"], r"stripe\.com"), "https://mcp.stripe.com"},
    "github": lambda: {*github_schemas.rest()[1], "https://api.githubcopilot.com/mcp/"},
    "slack": _slack_hosts,
    "aws": _aws_hosts,
    "openai": lambda: _urls("openai", ["*.py", "auth/*.py"], r"(?:api|auth)\.openai\.com"),
    "anthropic": lambda: _urls("anthropic", ["*.py", "lib/**/*.py"], r"(?:anthropic|claude)\.com"),
}


@every_pack
def test_each_host_is_guarded(pack):
    urls = {url for url in HOSTS[pack]() if url.split("/")[2] not in NOT_GUARDED}
    assert urls
    assert sorted(url for url in urls if not is_guarded(pack, url)) == []
    assert not is_guarded(pack, "https://example.test")


def test_the_list_of_posted_reads_is_the_one_that_botocore_gives():
    listed = map(str.split, botocore_models.LISTED.read_text().splitlines())
    given = {service: paths for service, paths in botocore_models.posted_reads().items() if paths}
    assert {service: paths for service, *paths in listed} == given


def test_the_github_packs_own_queries_fit_the_schema():
    pack = yaml.safe_load(pack_file("github").read_text())
    reads = [
        *pack["resources"].values(),
        *(a.get("reconcile", {}) for a in pack["actions"].values()),
    ]
    queries = [read["json"]["query"] for read in reads if "json" in read]
    assert len(queries) == 5
    schema = github_schemas.schema()
    assert [
        error for text in queries for error in graphql.validate(schema, graphql.parse(text))
    ] == []
