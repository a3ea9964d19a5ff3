"""The github pack's merges, read-backs and GraphQL actions, with PyGithub."""

import uuid

import github
import pytest

from tests.integrations.packs.github_client import pygithub, refused
from tests.integrations.packs.github_server import GitHub
from tests.integrations.packs.serving import serve_packs

REPO = "/repos/octo/app"
OTHER = "b" * 40


@pytest.fixture(scope="module")
def shared_api():
    with GitHub() as server:
        yield server


@pytest.fixture(scope="module")
def proxy(shared_api, tmp_path_factory):
    with serve_packs(tmp_path_factory.mktemp("github"), github=shared_api.url) as server:
        yield server


@pytest.fixture
def sdk(api, proxy, monkeypatch):
    with pygithub(proxy, api.url, uuid.uuid4().hex, monkeypatch, lazy=True) as client:
        yield client


def rest(sdk, method, path, **fields):
    return sdk.requester.requestJsonAndCheck(method, REPO + path, input=fields or None)[1]


def query(sdk, text):
    return sdk.requester.graphql_query(text, {})[1]["data"]


def mutate(sdk, name, selection="clientMutationId", **fields):
    text = f"mutation($input: Input!) {{ done: {name}(input: $input) {{ {selection} }} }}"
    return sdk.requester.graphql_query(text, {"input": fields})[1]["data"]["done"]


def test_the_sdk_does_not_notice_a_lost_reply(api, sdk):
    repo = sdk.get_repo("octo/app")
    repo.create_issue("An older one")
    api.lose_next_reply = True
    assert repo.create_issue("It crashes").number == 2
    api.lose_next_reply = True
    assert repo.get_issue(1).create_comment("Looking.").id == 1
    assert (len(api.issues), len(api.comments)) == (2, 1)


@pytest.mark.parametrize("path", ["/pulls/1/merge", "/pulls/1/merge-async"])
@pytest.mark.parametrize("read", ["/pulls/1", "/pulls"])
def test_only_the_head_that_was_read_is_merged(api, sdk, path, read):
    assert "must be read" in refused("stale", rest, sdk, "PUT", path)
    rest(sdk, "GET", read)
    seen, api.head = api.head, OTHER
    assert OTHER in refused("stale", rest, sdk, "PUT", path)
    rest(sdk, "GET", read)
    assert OTHER in refused("blocked", rest, sdk, "PUT", path, sha=seen)
    assert "bypasses" in refused("held", rest, sdk, "PUT", path, bypass_rules=True)
    api.lose_next_reply = True
    assert api.merge_commit in str(rest(sdk, "PUT", path))
    assert api.effects == [path]


@pytest.mark.parametrize(
    "read",
    [
        '{ node(id: "PR_1") { ... on PullRequest { headRefOid } } }',
        "{ repository { pullRequest(number: 1) { id headRefOid } } }",
        "{ repository { pullRequests(first: 5) { nodes { id headRefOid } } } }",
        None,
    ],
)
def test_the_same_holds_for_graphql(api, sdk, read):
    def look():
        return query(sdk, read) if read else rest(sdk, "GET", "/pulls/1")

    merge, pull = (mutate, sdk, "mergePullRequest"), {"pullRequestId": "PR_1"}
    query(sdk, "{ repository { pullRequest(number: 1) { id } } }")
    assert "must be read" in refused("stale", *merge, **pull)
    look()
    seen, api.head = api.head, OTHER
    assert OTHER in refused("stale", *merge, **pull)
    look()
    assert OTHER in refused("blocked", *merge, **pull, expectedHeadOid=seen)
    assert "no such pull request" in refused("blocked", *merge, pullRequestId="PR_9")
    mutate(sdk, "mergePullRequest", **pull)
    assert api.effects == ["merge"]


@pytest.mark.parametrize("lost", [False, True])
def test_graphql_issues_and_comments_are_made_once(api, sdk, lost):
    issue = {"repositoryId": "R_1", "title": "It crashes"}
    comment = {"subjectId": "PR_1", "body": "Looking."}
    for attempt in ("first", "second"):
        api.lose_next_reply = lost
        made = mutate(sdk, "createIssue", "issue { number }", **issue, clientMutationId=attempt)
        assert made["issue"]["number"] == 1
        api.lose_next_reply = lost
        made = mutate(sdk, "addComment", "commentEdge { node { id } }", **comment)
        assert made["commentEdge"]["node"]["id"] == "1"
    assert refused("mismatch", mutate, sdk, "createIssue", **issue, body="In other words.")
    assert api.effects == ["issue", "comment"]


def test_a_mutation_that_github_refused_can_be_made_again(api, sdk):
    api.refuse_next = True
    with pytest.raises(github.GithubException, match="GitHub says no"):
        mutate(sdk, "addComment", subjectId="PR_1", body="Hello")
    mutate(sdk, "addComment", subjectId="PR_1", body="Hello")
    assert api.effects == ["comment"]


@pytest.mark.parametrize(
    "name",
    ["deleteRef", "updateRefs", "transferIssue", "enablePullRequestAutoMerge", "archiveRepository"],
)
def test_mutations_that_do_damage_wait(api, sdk, name):
    assert refused("held", mutate, sdk, name, repositoryId="R_1")
    assert api.effects == []


def test_forced_updates_guarded_branches_and_approvals_wait(api, sdk):
    update = (rest, sdk, "PATCH")
    assert "forced" in refused("held", *update, "/git/refs/heads/fix/it", sha=OTHER, force=True)
    for ref in ("heads/main", "heads%2Fmain", "heads/release/1.0", "tags/v1"):
        assert refused("held", *update, f"/git/refs/{ref}", sha=OTHER)
    assert refused("held", rest, sdk, "POST", "/pulls/1/reviews", event="APPROVE")
    rest(sdk, "PATCH", "/git/refs/heads/fix/it", sha=OTHER, force=False)
    rest(sdk, "POST", "/pulls/1/reviews", event="COMMENT", body="One question.")
    assert api.effects == ["/git/refs/heads/fix/it", "/pulls/1/reviews"]
