"""A server with GitHub's whole GraphQL schema, which makes up what it is asked for."""

import aiohttp
import graphql
from aiohttp import web

from tests.support.upstream import Threaded
from tests.sweeps.github_schemas import schema

_BY_TYPE = {"Int": 1, "Float": 1, "Boolean": False, "DateTime": "2027-01-01T00:00:00Z"}
_BY_FIELD = {
    "Label.name": "bug",
    "PullRequest.url": "http://github.localhost/octo/app/pull/1",
    "PullRequest.state": "OPEN",
    "PullRequest.isDraft": True,
    "Repository.name": "app",
    "Repository.viewerPermission": "WRITE",
    "Repository.parent": None,
}
_WITH_ONE_ITEM = ("LabelConnection", "UserConnection")


class Graph(Threaded):
    """`effects` has each mutation's name, and each other write's method and path."""

    def __init__(self):
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._handle)
        super().__init__(app)
        self.effects = []

    async def _handle(self, request):
        if request.path != "/graphql":
            if request.method != "GET":
                self.effects.append(f"{request.method} {request.path}")
            return web.json_response({})
        body = await request.json()
        # Not validated: gh selects fields in ways that only GitHub allows.
        result = graphql.execute_sync(
            schema(),
            graphql.parse(body["query"]),
            variable_values=body.get("variables"),
            field_resolver=self._make_up,
            type_resolver=self._choose_type,
        )
        return web.json_response(result.formatted)

    def _choose_type(self, value, info, kind):
        names = [it.name for it in info.schema.get_possible_types(kind)]
        return next((name for name in ("PullRequest", "User") if name in names), names[0])

    def _make_up(self, parent, info, **args):
        owner, kind = info.parent_type.name, graphql.get_named_type(info.return_type)
        if owner == "Mutation":
            self.effects.append(info.field_name)
        if (field := f"{owner}.{info.field_name}") in _BY_FIELD:
            return _BY_FIELD[field]
        if graphql.is_list_type(graphql.get_nullable_type(info.return_type)):
            return [{}] if owner in _WITH_ONE_ITEM else []
        if graphql.is_enum_type(kind):
            return next(iter(kind.values))
        return _BY_TYPE.get(kind.name, "octo") if graphql.is_scalar_type(kind) else {}


class ToGateway(Threaded):
    """A proxy for gh, which takes no base URL and uses no proxy for 127.0.0.1.

    Whatever host it is asked for, it asks the gateway.
    """

    def __init__(self, base):
        async def handle(request):
            names = ("Authorization", "Content-Type", "Accept")
            headers = {name: request.headers[name] for name in names if name in request.headers}
            url, body = base + request.url.raw_path_qs, await request.read()
            async with aiohttp.request(request.method, url, headers=headers, data=body) as reply:
                return web.json_response(body=await reply.read(), status=reply.status)

        app = web.Application()
        app.router.add_route("*", "/{path:.*}", handle)
        super().__init__(app)
