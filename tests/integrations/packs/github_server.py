"""What Gitea cannot stand in for: GitHub's GraphQL, its merges, and replies that get lost."""

import secrets
from datetime import UTC, datetime

import graphql
from aiohttp import web

from tests.support.upstream import Threaded

SCHEMA = graphql.build_schema("""
    interface Node { id: ID! }
    type IssueComment {
      id: ID!, url: String, body: String, createdAt: String, viewerDidAuthor: Boolean
    }
    type Comments { nodes: [IssueComment] }
    type Issue implements Node {
      id: ID!, number: Int, url: String, title: String, createdAt: String, viewerDidAuthor: Boolean
      comments(last: Int): Comments
    }
    type Issues { nodes: [Issue] }
    type PullRequest implements Node {
      id: ID!, headRefOid: String, baseRefName: String, comments(last: Int): Comments
    }
    type Pulls { nodes: [PullRequest] }
    type Repository implements Node {
      id: ID!, issues(last: Int): Issues
      pullRequest(number: Int): PullRequest, pullRequests(first: Int): Pulls
    }
    type Query { node(id: ID!): Node, repository(owner: String, name: String): Repository }

    input Input {
      clientMutationId: String, repositoryId: ID, subjectId: ID, pullRequestId: ID
      title: String, body: String, expectedHeadOid: String
    }
    type Edge { node: IssueComment }
    type Payload { clientMutationId: String, issue: Issue, commentEdge: Edge }
    type Mutation {
      createIssue(input: Input!): Payload
      addComment(input: Input!): Payload
      mergePullRequest(input: Input!): Payload
    }
""")


class GitHub(Threaded):
    """One repository, octo/app, with one pull request."""

    def __init__(self):
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._handle)
        super().__init__(app)
        self.reset()

    def reset(self):
        self.head, self.merge_commit = "a" * 40, secrets.token_hex(20)
        self.issues, self.comments, self.effects = [], [], []
        self.lose_next_reply = self.refuse_next = False

    async def _handle(self, request):
        body, before = await request.json() if request.can_read_body else {}, len(self.effects)
        path = request.path.removeprefix("/repos/octo/app")
        reply = self._graphql(body) if path == "/graphql" else self._rest(request, path, body)
        if self.lose_next_reply and len(self.effects) > before:
            self.lose_next_reply = False
            request.transport.abort()
        return web.json_response(reply)

    def _make(self, kind, items, fields):
        self.effects.append(kind)
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        number = len(items) + 1
        items.append(
            {**fields, "id": number, "number": number, "created_at": now, "createdAt": now}
        )
        items[-1]["viewerDidAuthor"] = True
        return items[-1]

    def _rest(self, request, path, body):
        if path in ("/issues", "/issues/1/comments"):
            items = self.issues if path == "/issues" else self.comments
            if request.method == "POST":
                return self._make(path, items, body)
            since = datetime.fromisoformat(request.query.get("since", "2000-01-01T00:00:00Z"))
            return [item for item in items if datetime.fromisoformat(item["created_at"]) >= since]
        if request.method != "GET":
            self.effects.append(path)
            return {"merged": True, "sha": self.merge_commit}
        pull = {"number": 1, "node_id": "PR_1", "head": {"sha": self.head}, "base": {"ref": "main"}}
        pull |= {"merged": bool(self.effects), "merge_commit_sha": self.merge_commit}
        return [pull] if path == "/pulls" else pull | {"url": f"{self.url}{request.path}"}

    def _graphql(self, body):
        pull = {"__typename": "PullRequest", "id": "PR_1", "comments": {"nodes": self.comments}}
        pull |= {"headRefOid": self.head, "baseRefName": "main"}
        repository = {"__typename": "Repository", "id": "R_1", "issues": {"nodes": self.issues}}
        repository |= {"pullRequest": pull, "pullRequests": {"nodes": [pull]}}

        def mutation(kind, items, payload):
            def resolve(_, input):
                if self.refuse_next:
                    self.refuse_next = False
                    raise ValueError("GitHub says no")
                return payload(self._make(kind, items, input))

            return resolve

        root = {
            "node": lambda _, id: {"PR_1": pull, "R_1": repository}.get(id),
            "repository": repository,
            "createIssue": mutation("issue", self.issues, lambda made: {"issue": made}),
            "addComment": mutation(
                "comment", self.comments, lambda c: {"commentEdge": {"node": c}}
            ),
            "mergePullRequest": mutation("merge", [], lambda _: {}),
        }
        result = graphql.graphql_sync(
            SCHEMA, body["query"], root, variable_values=body.get("variables")
        ).formatted
        for error in result.get("errors", ()):
            error["type"] = "UNPROCESSABLE"
        return result
