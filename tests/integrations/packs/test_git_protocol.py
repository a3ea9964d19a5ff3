"""Pushes that git itself will not make on demand, and replies that a server seldom gives."""

import gzip
import os

import pytest
from aiohttp import web

from checkvalve.wire.protocols.git import MOST_REFS
from tests.support.gitea import Git
from tests.support.proxy import Proxy, verdict

POLICY = """
actions:
  push:
    match: POST /{repo...}/git-receive-pack
    rules:
      - {block: args.ref == 'refs/heads/main', reason: "Not to main.\\nOpen a pull request."}
  fetch:
    match: POST /secret.git/git-upload-pack
    rules:
      - {block: true, reason: Not this repository.}
"""
MAX_BODY = 300_000
PATH = "/app.git/git-receive-pack"
OLD, NEW = "a" * 40, "b" * 40


def packets(*lines):
    encoded = [line if isinstance(line, bytes) else line.encode() for line in lines]
    return b"".join(b"%04x" % (len(line) + 4) + line for line in encoded) + b"0000"


def commands(*branches, asks="report-status"):
    first, *others = (f"{OLD} {NEW} refs/heads/{branch}" for branch in branches)
    return packets(f"{first}\0 {asks}", *others)


def in_bands(report):
    return packets(b"\2Resolving\n", b"\1" + report[:9], b"\1" + report[9:])


TAKEN = packets("unpack ok\n", "ok refs/heads/a\n")


@pytest.fixture(scope="module")
def proxy(shared_api, tmp_path_factory):
    other = (f"{shared_api.url}/shop", "unmatched: {write: block}")
    policies = {"forge": (shared_api.url, POLICY), "shop": other}
    with Proxy(tmp_path_factory.mktemp("git"), policies, "--max-body", MAX_BODY) as server:
        yield server


@pytest.fixture
def push(api, proxy):
    agent = proxy.agent()

    def push(body, reply=TAKEN, path=PATH, **headers):
        async def answer(request):
            api.effects.append(await request.read())
            return web.Response(body=reply)

        api.handlers[path] = answer
        label = {"Content-Type": f"application/x-{path.rpartition('/')[2]}-request"}
        return agent.post(path, content=body, headers=label | headers)

    yield push
    proxy.close_clients()


def test_an_equal_push_is_replayed_in_the_framing_that_it_asks_for(api, push):
    banded = commands("a", asks="report-status side-band-64k")
    assert push(banded + b"PACK one", in_bands(TAKEN)).content == in_bands(TAKEN)
    assert push(banded + b"PACK two").content == in_bands(TAKEN)
    plain = push(commands("a") + b"PACK three")
    assert (verdict(plain), plain.content) == ("replayed", TAKEN)
    assert api.effects == [banded + b"PACK one"]


@pytest.mark.parametrize("pack", [b"", bytes(MAX_BODY * 2), os.urandom(MAX_BODY * 2)], ids=len)
@pytest.mark.parametrize("encoding", ["identity", "gzip"])
def test_refs_are_read_whatever_the_size_and_encoding(api, push, pack, encoding):
    encode = gzip.compress if encoding == "gzip" else bytes
    bad, good = encode(commands("a", "main") + pack), encode(commands("a") + pack)
    answers = [push(iter([body]), **{"Content-Encoding": encoding}) for body in (bad, good, good)]
    assert list(map(verdict, answers)) == ["blocked", "allowed", "replayed"]
    assert api.effects == [good]


@pytest.mark.parametrize(
    ("reply", "first", "second"),
    [
        (["unpack ok", "ok refs/heads/a", "ok refs/heads/b"], "allowed", "replayed"),
        (["unpack ok", "ng refs/heads/a no", "ng refs/heads/b no"], "allowed", "allowed"),
        (["unpack index-pack failed"], "allowed", "allowed"),
        (["unpack ok", "ok refs/heads/a", "ng refs/heads/b no"], "unknown", "unknown"),
        (["unpack ok", "ok refs/heads/a"], "unknown", "unknown"),
        ([], "unknown", "unknown"),
    ],
)
@pytest.mark.parametrize("frame", [bytes, in_bands])
def test_only_a_report_that_takes_every_ref_is_applied(api, push, reply, first, second, frame):
    answers = [push(commands("a", "b"), frame(packets(*reply))) for _ in range(2)]
    assert list(map(verdict, answers)) == [first, second]
    assert len(api.effects) == (2 if second == "allowed" else 1)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"not git",
        b"0000PACK",
        b"0002",
        commands("a")[:-4],
        commands("a")[:50],
        commands("a", "a"),
        commands("a", "main\0 atomic"),
        commands("a", asks="report-status push-options"),
        packets(f"{OLD} {NEW} refs/heads/".encode() + b"\xff"),
        packets("push-cert\0 report-status", "\n", f"{OLD} {NEW} refs/heads/main\n"),
        commands(*range(MOST_REFS + 1)),
    ],
    ids=lambda body: repr(body[-16:]),
)
def test_a_push_that_cannot_be_read_is_invalid(api, push, body):
    answer = push(body)
    assert (verdict(answer), api.effects) == ("invalid", [])
    assert b"This call was not sent" in answer.content


def test_every_one_of_many_refs_is_judged(api, push):
    branches = range(MOST_REFS - 1)
    taken = packets("unpack ok", *(f"ok refs/heads/{branch}" for branch in branches))
    assert verdict(push(commands(*branches, "main"))) == "blocked"
    assert verdict(push(commands(*branches), taken)) == "allowed"
    assert len(api.effects) == 1


def test_probes_and_fetches_are_reads(api, push):
    for _ in range(2):
        push(b"0000", b"")
        push(packets(f"want {OLD}\n"), path="/app.git/git-upload-pack")
    assert len(api.effects) == 4


def test_a_path_alone_does_not_make_a_fetch(api, proxy):
    label = {"Content-Type": "application/x-git-upload-pack-request"}
    post, path = proxy.agent(api="shop").post, "/refunds/git-upload-pack"
    answers = [
        post(path, json={"amount": 5}),
        post(path, content=b'{"amount": 5}', headers=label),
        post(path + "?amount=5", content=b"0000", headers=label),
    ]
    assert (list(map(verdict, answers)), api.requests) == (["blocked"] * 3, [])


def advertise(api, repository, service, offers):
    async def refs(request):
        body = packets(f"# service={service}\n") + packets(f"{OLD} refs/heads/old\0{offers}\n")
        return web.Response(body=body, content_type=f"application/x-{service}-advertisement")

    api.handlers[f"/{repository}/info/refs"] = refs


@pytest.mark.parametrize("offers", ["report-status", "report-status-v2 side-band-64k"])
def test_git_prints_why_a_push_was_refused(api, proxy, tmp_path, offers):
    advertise(api, "app.git", "git-receive-pack", offers)
    git = Git(tmp_path)
    git("init")
    git.commit()
    said = git.refused("push", proxy.about["gateway"] + "/forge/app.git", "HEAD:refs/heads/main")
    assert "[remote rejected]" in said and "Not to main. Open a pull request." in said
    assert api.writes == []


def test_git_prints_why_a_fetch_was_refused(api, proxy, tmp_path):
    advertise(api, "secret.git", "git-upload-pack", "multi_ack_detailed side-band-64k")
    said = Git(tmp_path).refused("clone", proxy.about["gateway"] + "/forge/secret.git")
    assert "Not this repository." in said
    assert api.writes == []
