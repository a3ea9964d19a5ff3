"""The github pack's undos that Gitea cannot show, against servers in GitHub's shape."""

import copy
import json

import graphql
import pytest
from aiohttp import web

from tests.integrations.packs.serving import roll_back, serve_packs

ROOT = "/repos/octo/app"
_FIELDS = """id: ID!, title: String!, body: String!, closed: Boolean!
    labels(first: Int): Some, assignees(first: Int): Some"""
_KINDS = "Node & Comment & Closable & Labelable & Assignable"
_INPUTS = {
    "createIssue": "repositoryId: ID!, title: String!",
    "createPullRequest": "repositoryId: ID!, title: String!",
    "createRef": "repositoryId: ID!",
    "addComment": "subjectId: ID!, body: String!",
    "updateIssue": "id: ID!, title: String, body: String",
    "closeIssue": "issueId: ID!",
    "reopenIssue": "issueId: ID!",
    "closePullRequest": "pullRequestId: ID!",
    "deleteIssueComment": "id: ID!",
    "deleteRef": "refId: ID!",
    "addLabelsToLabelable": "labelableId: ID!, labelIds: [ID!]!",
    "removeLabelsFromLabelable": "labelableId: ID!, labelIds: [ID!]!",
    "addAssigneesToAssignable": "assignableId: ID!, assigneeIds: [ID!]!",
    "removeAssigneesFromAssignable": "assignableId: ID!, assigneeIds: [ID!]!",
}
SCHEMA = graphql.build_schema(f"""
    interface Node {{ id: ID! }}
    interface Comment {{ body: String! }}
    interface Closable {{ closed: Boolean! }}
    interface Labelable {{ labels(first: Int): Some }}
    interface Assignable {{ assignees(first: Int): Some }}
    type One {{ id: ID!, oid: String }}
    type Some {{ nodes: [One] }}
    type Issue implements {_KINDS} {{ {_FIELDS} }}
    type PullRequest implements {_KINDS} {{ {_FIELDS} }}
    type IssueComment implements Node & Comment {{ id: ID!, body: String! }}
    type Ref implements Node {{ id: ID!, target: One }}
    type Edge {{ node: One }}
    type Payload {{
      clientMutationId: String, issue: One, pullRequest: One, ref: One, commentEdge: Edge
    }}
    type Query {{ node(id: ID!): Node }}
    {" ".join(f"input {name}Input {{ {fields} }}" for name, fields in _INPUTS.items())}
    type Mutation {{ {" ".join(f"{name}(input: {name}Input!): Payload" for name in _INPUTS)} }}
""")
_MADE = {"createIssue": "Issue", "createPullRequest": "PullRequest"}
_MADE |= {"createRef": "Ref", "addComment": "IssueComment"}


def node(kind, **fields):
    lists = {"labels": {"nodes": []}, "assignees": {"nodes": []}}
    return {"__typename": kind, "title": "", "body": "", "closed": False, **lists, **fields}


@pytest.fixture(scope="module")
def proxy(shared_api, tmp_path_factory):
    with serve_packs(tmp_path_factory.mktemp("undos"), github=shared_api.url) as server:
        yield server


@pytest.fixture
def nodes(api):
    nodes = {"I_1": node("Issue", title="Theirs", labels={"nodes": [{"id": "bug"}]})}

    def mutate(info, input):
        name, (subject, *values) = info.field_name, input.values()
        if name in _MADE:
            nodes[name] = node(_MADE[name])
        elif name.startswith("delete"):
            del nodes[subject]
        elif name == "updateIssue":
            nodes[subject] |= {field: input[field] for field in input.keys() - {"id"}}
        elif not values:
            nodes[subject]["closed"] = name.startswith("close")
        else:
            some = nodes[subject]["labels" if "Label" in name else "assignees"]
            had, given = {one["id"] for one in some["nodes"]}, set(values[0])
            now = had | given if name.startswith("add") else had - given
            some["nodes"] = [{"id": one} for one in sorted(now)]
        made = {"id": name}
        return {"issue": made, "pullRequest": made, "ref": made, "commentEdge": {"node": made}}

    async def answer(request):
        body = await request.json()
        root = {**dict.fromkeys(_INPUTS, mutate), "node": lambda _, id: nodes.get(id)}
        result = graphql.graphql_sync(SCHEMA, body["query"], root, None, body.get("variables"))
        assert not result.errors
        return web.json_response(result.formatted)

    api.handlers["/graphql"] = answer
    return nodes


def mutate(agent, *mutations):
    for mutation in mutations:
        selection = "" if mutation.endswith("}") else "{ clientMutationId }"
        agent.post(
            "/graphql", json={"query": f"mutation {{ {mutation} {selection} }}"}
        ).raise_for_status()


def test_mutations_are_taken_back(nodes, proxy):
    agent, before = proxy.agent(api="github"), copy.deepcopy(nodes["I_1"])
    mutate(
        agent,
        'createIssue(input: {repositoryId: "R", title: "Mine"}) { issue { id } }',
        'createPullRequest(input: {repositoryId: "R", title: "Fix"}) { pullRequest { id } }',
        'createRef(input: {repositoryId: "R"}) { ref { id } }',
        'addComment(input: {subjectId: "I_1", body: "Hi"}) { commentEdge { node { id } } }',
        'updateIssue(input: {id: "I_1", title: "Renamed"})',
        'addLabelsToLabelable(input: {labelableId: "I_1", labelIds: ["bug", "a", "b"]})',
        'removeLabelsFromLabelable(input: {labelableId: "I_1", labelIds: ["bug", "absent"]})',
        'addAssigneesToAssignable(input: {assignableId: "I_1", assigneeIds: ["ann", "bo"]})',
        'removeAssigneesFromAssignable(input: {assignableId: "I_1", assigneeIds: ["ann"]})',
        'reopenIssue(input: {issueId: "I_1"})',  # it was open, so there is nothing to close
        'closeIssue(input: {issueId: "I_1"})',
    )
    statuses, report = roll_back(proxy, agent.run)
    assert [status for _, status in statuses] == ["undone"] * 11, report
    assert nodes.pop("I_1") == before
    closed = {name: made["closed"] for name, made in nodes.items()}
    assert closed == {"createIssue": True, "createPullRequest": True}


def test_a_mutation_stays_if_its_id_is_unknown_or_its_subject_has_changed(nodes, proxy):
    agent = proxy.agent(api="github")
    mutate(
        agent,
        'createIssue(input: {repositoryId: "R", title: "Mine"})',
        'updateIssue(input: {id: "I_1", title: "Renamed"})',
    )
    nodes["I_1"]["title"] = "A person's"
    statuses, _ = roll_back(proxy, agent.run)
    assert statuses == [("graphql_edit_issue", "changed"), ("graphql_create_issue", "irreversible")]
    assert (nodes["I_1"]["title"], nodes["createIssue"]["closed"]) == ("A person's", False)


def test_an_alias_cannot_aim_an_undo_at_another_issue(nodes, proxy):
    nodes["updateIssue"] = node("Issue")  # the id in the second reply
    agent = proxy.agent(api="github")
    mutate(
        agent,
        """mine: createIssue(input: {repositoryId: "R", title: "Mine"}) { issue { id } }
        createIssue: updateIssue(input: {id: "I_1", title: "Renamed"}) { issue { id } }""",
    )
    assert [status for _, status in roll_back(proxy, agent.run)[0]] == ["irreversible"]
    assert not nodes["updateIssue"]["closed"]


def test_refs_reviews_and_assignees_are_taken_back(api, proxy):
    async def made(request):
        return web.json_response({"id": 7, "ref": "refs/heads/new", "state": "PENDING"})

    api.handlers = {ROOT + p: made for p in ("/git/refs", "/pulls/1/comments", "/pulls/1/reviews")}
    api.records = {
        f"{ROOT}/git/ref/heads/new": {"object": {"sha": "a"}},
        f"{ROOT}/git/ref/heads/fix": {"object": {"sha": "b"}},
        f"{ROOT}/issues/1": {"assignees": [{"login": "ann"}]},
        f"{ROOT}/pulls/comments/7": {"body": "Why?"},
        f"{ROOT}/pulls/1/requested_reviewers": {"users": [{"login": "Ann"}], "teams": []},
    }
    agent = proxy.agent(api="github")
    for method, path, body in [
        ("POST", "/git/refs", {"ref": "refs/heads/new", "sha": "a"}),
        ("PATCH", "/git/refs/heads/fix", {"sha": "c"}),
        ("POST", "/pulls/1/comments", {"body": "Why?"}),
        ("POST", "/pulls/1/reviews", {"body": "A draft"}),
        ("POST", "/pulls/1/requested_reviewers", {"reviewers": ["ann", "bo"]}),
        ("POST", "/issues/1/assignees", {"assignees": ["bo"]}),
    ]:
        agent.request(method, ROOT + path, json=body).raise_for_status()
    api.effects.clear()
    statuses, report = roll_back(proxy, agent.run)
    assert [status for _, status in statuses] == ["undone"] * 6, report
    assert [
        (s.method, s.path.removeprefix(ROOT), json.loads(s.body or "{}")) for s in api.effects
    ] == [
        ("PATCH", "/issues/1", {"assignees": ["ann"]}),
        ("DELETE", "/pulls/1/requested_reviewers", {"reviewers": ["bo"], "team_reviewers": []}),
        ("DELETE", "/pulls/1/reviews/7", {}),
        ("DELETE", "/pulls/comments/7", {}),
        ("PATCH", "/git/refs/heads%2Ffix", {"sha": "b", "force": True}),
        ("DELETE", "/git/refs/heads%2Fnew", {}),
    ]
