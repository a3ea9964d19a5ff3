"""Writes a recorded call as a test, from the facts that its decision saw."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import yaml
from msgspec import UNSET

from checkvalve.authoring.testing.comparing import SENT, is_failure
from checkvalve.authoring.testing.origins import conversation
from checkvalve.authoring.testing.recorded import Recorded
from checkvalve.authoring.testing.requests import read_line, read_step
from checkvalve.authoring.testing.script import LAST
from checkvalve.core.address import BaseUrl
from checkvalve.core.errors import CheckvalveError
from checkvalve.core.values import ABSENT, dig
from checkvalve.core.verdicts import Ref
from checkvalve.eventlog.events import CallEvent, LoggedFacts
from checkvalve.policy.model import Policy
from checkvalve.policy.routes import PROTOCOLS

Data = dict[str, Any]

_S3_HEADERS = {"acl": "x-amz-acl", "copySource": "x-amz-copy-source"}
_MADE_ANEW = ("host", "content-length", "content-encoding", "accept-encoding")


def as_test(policy: Policy, call: Recorded) -> str:
    event, first = call.decision, (call.earlier or call).decision
    steps = _Steps(policy, first).all()
    if call.earlier:
        steps += _repeat(policy, event, call.earlier, steps[-1])
    name = f"{event.action or 'an unmatched call'} is {_verdict(event)}, as {event.call} was"
    file = {"now": int(first.at), "agent": first.agent, "run": first.run}
    style: Data = {"sort_keys": False, "allow_unicode": True, "default_flow_style": None}
    return str(yaml.dump({**file, "tests": {name: steps}}, None, _Dumper, width=110, **style))


def _verdict(event: CallEvent) -> str:
    return str((event.shadow or event).verdict)


def _repeat(policy: Policy, event: CallEvent, earlier: Recorded, its_step: Data) -> list[Data]:
    """What became of the earlier call, and then the one that repeats it."""
    first = earlier.decision
    kinds = {one.kind for one in earlier.events if one.at <= event.at}
    steps: list[Data] = []
    if "denied" in kinds:
        steps.append({"deny": LAST})
    elif {"approved", "sending"} <= kinds:
        steps.append({"approve": LAST})
    if "unknown" in kinds and "applied" not in kinds:
        its_step["reply"] = "lost"
        (steps[0] if steps else its_step)["expect"] = "unknown"
    if (gap := int(event.at - first.at)) > 0:
        steps.append({"wait": f"{gap}s"})
    who = {n: getattr(event, n) for n in ("agent", "run") if getattr(event, n) != getattr(first, n)}
    if not event.facts or _verdict(event) in ("replayed", "denied", "unknown"):
        return [*steps, {**_Steps(policy, event).expectation("again"), **who}]
    *before, last = _Steps(policy, event).all(is_first=False)
    return [*steps, *before, last | who]


class _Steps:
    def __init__(self, policy: Policy, event: CallEvent) -> None:
        if event.api not in policy.apis:
            raise CheckvalveError(
                f"the call is for the API {event.api}, which is not among the policies"
            )
        self._policy, self._event = policy, event
        self._api = policy.apis[event.api]
        self._facts = event.facts or LoggedFacts()

    def all(self, *, is_first: bool = True) -> list[Data]:
        resources = self._resources()
        if not is_first:  # the rest is as the earlier call left it
            return [*([self._replies(resources)] if resources else []), self._call()]
        talk = conversation(self._policy, self._api, self._facts.origins)
        return [*talk, *self._reads(resources), *self._setting(), self._call()]

    def _resources(self) -> dict[Ref, Any]:
        found = {}
        for entry in self._facts.resources:
            api, name, params = entry.ref
            resources = self._policy.apis[api].resources if api in self._policy.apis else {}
            value = (
                dig(self._facts.states, ".".join(map(str, entry.place))) if entry.place else None
            )
            if name in resources and len(params) == len(resources[name].read.params):
                found[Ref(api, name, tuple(map(str, params)))] = None if value is ABSENT else value
        return found

    def _replies(self, resources: dict[Ref, Any]) -> Data:
        def reply(ref: Ref, value: Any) -> Any:
            if value is None:
                return None if self._policy.resource(ref).read.template.method == "graphql" else 404
            is_plain = isinstance(value, dict) and not any(name.startswith("$") for name in value)
            return value if is_plain else {"$body": value}

        return {"upstream": {read_line(self._policy, r): reply(r, v) for r, v in resources.items()}}

    def _reads(self, resources: dict[Ref, Any]) -> Iterator[Data]:
        """What the run had read, and then what the resources were at the call."""
        beliefs = {belief.resource: belief for belief in self._facts.beliefs}
        seen = {
            ref: _with_fields(value, beliefs[str(ref)].watched)
            for ref, value in resources.items()
            if str(ref) in beliefs
        }
        if seen:
            yield self._replies(resources | seen)
            yield from (read_step(self._policy, ref) for ref in seen)
            ages = {ref: self._event.at - beliefs[str(ref)].read_at for ref in seen}
            limits = {ref: self._policy.resource(ref).must_read for ref in seen}
            if too_old := [
                ages[ref] for ref, limit in limits.items() if limit and ages[ref] > limit
            ]:
                yield {"wait": f"{int(max(too_old)) + 1}s"}
        if resources and (not seen or resources | seen != resources):
            yield self._replies(resources)

    def _setting(self) -> Iterator[Data]:
        run = self._facts.run or {}
        for step, name in (("label", "labels"), ("remember", "memory")):
            if run.get(name):
                yield {step: run[name]}
        limits = self._facts.limits
        if used := {s.limit: s.used for s in limits if s.used and s.limit in self._policy.limits}:
            yield {"used": used}
        for machine in self._facts.machines:
            kept = {n: getattr(machine, n) for n in ("key", "state", "flow") if getattr(machine, n)}
            yield {"place": machine.workflow, **kept}

    def _call(self) -> Data:
        headers = {n: v for n, v in (self._facts.headers or {}).items() if n not in _MADE_ANEW}
        if (self._event.operation or "").startswith("aws s3:"):
            args = self._event.args
            headers |= {header: args[name] for name, header in _S3_HEADERS.items() if name in args}
        return self._request() | ({"headers": headers} if headers else {}) | self.expectation()

    def expectation(self, key: str = "expect") -> Data:
        event, verdict = self._event, _verdict(self._event)
        action = self._api.actions.get(event.action or "", self._api.default_action)
        step: Data = {key: verdict}
        # The policy's own word counts: a server's --shadow is not part of a test.
        if action.shadow and verdict != "allowed":
            step = {key: "allowed", "shadow": verdict}
        judges_reply = action.outcome.expressions or action.checks_reply or action.observes_reply
        if step[key] == "allowed" and judges_reply:
            step[key] = SENT  # the log has no reply
        if fired := event.fired:
            step["fired"] = list(dict.fromkeys(one.name for one in fired))
        if is_failure(reason := (event.shadow or event).reason):
            step["reason"] = reason
        return step

    def _request(self) -> Data:
        event, args = self._event, self._event.args
        api = f"{self._api.name} " if len(self._policy.apis) > 1 else ""
        protocol, _, name = (event.operation or "").partition(" ")
        url = urlsplit(event.url)
        by_url = protocol == "aws" and (name.startswith("s3:") or name.partition(":")[2].isupper())
        if protocol in PROTOCOLS and not by_url:
            args = {n: value for n, value in args.items() if (protocol, n) != ("aws", "Action")}
            return {"call": f"{api}{event.operation}", **({"args": args} if args else {})}
        target = self._below_base(event.url)
        step: Data = {"call": f"{api if target.startswith('/') else ''}{event.method} {target}"}
        if protocol == "git" and "ref" in args:
            return step | {"push": {n: args[n] for n in ("ref", "creates", "deletes") if args[n]}}
        in_query = {name.partition("[")[0] for name, _ in parse_qsl(url.query, True)}
        fields = (
            {} if name.startswith("s3:") else {n: v for n, v in args.items() if n not in in_query}
        )
        body = fields if self._facts.body is UNSET else self._facts.body
        kind = "form" if self._facts.request and self._facts.request.form else "json"
        if isinstance(body, str):
            return step | {"text": body}
        return step | {kind: body} if body else step

    def _below_base(self, url: str) -> str:
        """A path where that will do, as the call may have gone to an `--upstream`."""
        parts = urlsplit(url)
        asked = BaseUrl.parse(f"{parts.scheme}://{parts.netloc}")
        base = self._api.default_base
        if base is None or any(
            other != base and other.covers(asked.host, asked.port) for other in self._api.upstreams
        ):
            return url
        target = parts.path + (parts.query and f"?{parts.query}")
        is_below = f"{parts.path}/".startswith(f"{base.path}/")
        return "/" + target.removeprefix(base.path if is_below else "").removeprefix("/")


def _with_fields(value: Any, watched: Data | None) -> Any:
    if watched is None:
        return None
    for dotted, item in watched.items():
        value = _with_field(value, dotted.split("."), item)
    return value


def _with_field(value: Any, names: list[str], item: Any) -> Any:
    if not names:
        return item
    first, *rest = names
    if isinstance(value, list) and first.isdecimal():
        return [_with_field(v, rest, item) if at == int(first) else v for at, v in enumerate(value)]
    value = value if isinstance(value, dict) else {}
    return {**value, first: _with_field(value.get(first), rest, item)}


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)
