"""A scripted model that speaks Chat Completions, Responses, Messages and Gemini, whole or streamed.

A script is a function from `Asked` to `Say`. The default one, `follow_plan`, does what the user's
latest message lists as JSON: `[[["get_ticket", {"id": "T1"}]], [["credit", {"amount": 5}]]]` is two
steps of one call each. After the last step it says "done: " and the last result.
"""

import asyncio
import inspect
import itertools
import json
from dataclasses import dataclass, field

from aiohttp import web

from tests.support.upstream import Threaded

FORMATS = ("chat", "responses", "anthropic", "gemini")


@dataclass
class Say:
    text: str = ""
    calls: list = field(default_factory=list)  # each is (name, args) or (name, args, id)
    thinks: bool = False  # with a reasoning item, a thinking block or a signature


@dataclass
class Asked:
    format: str
    body: dict
    headers: dict
    history: list  # each is (role, text); the roles are user, model, tool and note

    def texts(self, role):
        return [text for said_by, text in self.history if said_by == role]

    @property
    def user(self):
        return self.texts("user")[-1]

    @property
    def results(self):
        """Of the tools, since the user's latest message."""
        start = max(at for at, (role, _) in enumerate(self.history) if role == "user")
        return [text for role, text in self.history[start:] if role == "tool"]


def follow_plan(asked):
    text, done = asked.user, len(asked.results)
    steps = json.JSONDecoder().raw_decode(text[text.index("[[") :])[0] if "[[" in text else []
    for step in steps:
        if done <= 0:
            return Say(f"I will call {step[0][0]}.", step)
        done -= len(step)
    return Say("done: " + "".join(asked.results[-1:]))


def _text(content):
    if isinstance(content, list):
        return "".join(part.get("text", "") for part in content)
    return content or ""


def _history(items):
    """Of any format. The roles and the kinds of part do not clash."""
    for item in items:
        role, content = item.get("role"), item.get("parts", item.get("content"))
        if role == "tool" or item.get("type", "").endswith("_output"):
            yield "tool", _text(item.get("output", content))
        elif role in ("assistant", "model"):
            yield "model", _text(content)
        elif role in ("user", "system", "developer"):
            parts = content if isinstance(content, list) else [{"text": content}]
            for part in parts:
                if part.get("type") == "tool_result":
                    yield "tool", _text(part.get("content"))
                elif "functionResponse" in part:
                    response = dict(part["functionResponse"]["response"])
                    note = response.pop("checkvalve", None)
                    yield "tool", json.dumps(response)
                    yield from [("note", note)] if note else ()
                elif (text := part.get("text", "")).startswith("[Checkvalve]"):
                    yield "note", text
                elif text and role == "user":
                    yield "user", text


def _halves(text):
    return [text[: len(text) // 2], text[len(text) // 2 :]]


def _chat(name, say, calls, asked):
    base = {"id": f"chatcmpl-{name}", "created": 1, "model": asked.body.get("model")}
    made = [
        {"id": id_, "type": "function", "function": {"name": tool, "arguments": json.dumps(args)}}
        for id_, tool, args in calls
    ]
    message = {"role": "assistant", "content": say.text or None}
    message |= {"tool_calls": made} if made else {}
    end = {"index": 0, "finish_reason": "tool_calls" if made else "stop"}
    usage = {"usage": {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}}
    deltas = [{"role": "assistant"}, *({"content": half} for half in _halves(say.text) if half)]
    for at, call in enumerate(made):
        first = {**call, "index": at, "function": {**call["function"], "arguments": ""}}
        halves = _halves(call["function"]["arguments"])
        rest = [{"index": at, "function": {"arguments": half}} for half in halves]
        deltas += [{"tool_calls": [part]} for part in (first, *rest)]
    choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
    chunk = {**base, "object": "chat.completion.chunk"}
    events = [{**chunk, "choices": [choice]} for choice in (*choices, {**end, "delta": {}})]
    whole = {**base, "object": "chat.completion", "choices": [{**end, "message": message}], **usage}
    return whole, [*events, {**chunk, "choices": [], **usage}, "[DONE]"]


def _responses(name, say, calls, asked):
    items = [{"type": "reasoning", "id": f"rs_{name}", "summary": []}] if say.thinks else []
    part = {"type": "output_text", "text": say.text, "annotations": []}
    done = {"status": "completed"}
    if say.text:
        message = {"type": "message", "id": f"msg_{name}", "role": "assistant"}
        items.append({**message, "content": [part], **done})
    for id_, tool, args in calls:
        call = {"type": "function_call", "id": f"fc_{id_}", "call_id": id_, "name": tool}
        items.append({**call, "arguments": json.dumps(args), **done})
    usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
    usage["input_tokens_details"] = {"cached_tokens": 0}
    usage["output_tokens_details"] = {"reasoning_tokens": 0}
    whole = {"id": f"resp_{name}", "object": "response", "created_at": 1, "output": items, **done}
    whole |= {"model": asked.body.get("model"), "usage": usage, "parallel_tool_calls": True}
    whole |= {"tool_choice": "auto", "tools": []}
    steps = [("created", {"response": {**whole, "status": "in_progress", "output": []}})]
    for at, item in enumerate(items):
        where = {"output_index": at, "item_id": item["id"]}
        empty = {key: type(item[key])() for key in ("content", "arguments") if key in item}
        steps.append(("output_item.added", {"output_index": at, "item": {**item, **empty}}))
        if "content" in item:
            where |= {"content_index": 0, "logprobs": []}
            steps.append(("content_part.added", {**where, "part": {**part, "text": ""}}))
            steps += [("output_text.delta", {**where, "delta": h}) for h in _halves(say.text)]
            steps.append(("output_text.done", {**where, "text": say.text}))
            steps.append(("content_part.done", {**where, "part": part}))
        elif text := item.get("arguments"):
            kind = "function_call_arguments"
            steps += [(f"{kind}.delta", {**where, "delta": half}) for half in _halves(text)]
            steps.append((f"{kind}.done", {**where, "name": item["name"], "arguments": text}))
        steps.append(("output_item.done", {"output_index": at, "item": item}))
    steps.append(("completed", {"response": whole}))
    return whole, [
        {"type": f"response.{kind}", "sequence_number": at, **data}
        for at, (kind, data) in enumerate(steps)
    ]


def _anthropic(name, say, calls, asked):
    blocks = [{"type": "thinking", "thinking": "Hm.", "signature": name}] if say.thinks else []
    blocks += [{"type": "text", "text": say.text}] if say.text else []
    blocks += [{"type": "tool_use", "id": i, "name": tool, "input": a} for i, tool, a in calls]
    stop = {"stop_reason": "tool_use" if calls else "end_turn", "stop_sequence": None}
    whole = {"id": f"msg_{name}", "type": "message", "role": "assistant", "content": blocks, **stop}
    whole |= {"model": asked.body.get("model"), "usage": {"input_tokens": 10, "output_tokens": 5}}
    events = [{"type": "message_start", "message": {**whole, "content": [], "stop_reason": None}}]
    for at, block in enumerate(blocks):
        if (kind := block["type"]) == "tool_use":
            start, halves = {**block, "input": {}}, _halves(json.dumps(block["input"]))
            deltas = [{"type": "input_json_delta", "partial_json": half} for half in halves]
        else:
            start = {**block, kind: ""}
            deltas = [{"type": f"{kind}_delta", kind: half} for half in _halves(block[kind])]
            deltas += [{"type": "signature_delta", "signature": name}] * (kind == "thinking")
        events.append({"type": "content_block_start", "index": at, "content_block": start})
        events += [{"type": "content_block_delta", "index": at, "delta": d} for d in deltas]
        events.append({"type": "content_block_stop", "index": at})
    events.append({"type": "message_delta", "delta": stop, "usage": {"output_tokens": 5}})
    return whole, [*events, {"type": "message_stop"}]


def _gemini(name, say, calls, asked):
    """Like the real one, it gives its calls no id unless the script does."""
    made = [
        {
            "functionCall": {
                "name": call[0],
                "args": call[1],
                **({"id": call[2]} if call[2:] else {}),
            }
        }
        for call in say.calls
    ]
    if made and say.thinks:
        made[0]["thoughtSignature"] = name.encode().hex()
    usage = {"promptTokenCount": 10, "candidatesTokenCount": 5, "totalTokenCount": 15}

    def chunk(parts, **end):
        candidate = {"index": 0, "content": {"role": "model", "parts": parts}, **end}
        return {"responseId": name, "candidates": [candidate], "usageMetadata": usage}

    texts = [chunk([{"text": half}]) for half in _halves(say.text) if half]
    whole = chunk([{"text": say.text}] * bool(say.text) + made, finishReason="STOP")
    return whole, [*texts, chunk(made or [{"text": ""}], finishReason="STOP")]


_WRITERS = dict(zip(FORMATS, (_chat, _responses, _anthropic, _gemini), strict=True))
_ENDINGS = dict(zip(("/completions", "/responses", "/messages", "ontent"), FORMATS, strict=True))


def event_bytes(event):
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


class ScriptedModel:
    """With no socket. `asked` has every request. The script may be a coroutine function."""

    def __init__(self, script=follow_plan):
        self.script, self.asked = script, []
        self._names, self._stored = itertools.count(1), {}

    async def answer(self, path, headers, body):
        """The reply's media type, and its pieces."""
        form = next(form for ending, form in _ENDINGS.items() if path.endswith(ending))
        items = body.get("messages") or body.get("contents") or body.get("input") or []
        items = [{"role": "user", "content": items}] if isinstance(items, str) else items
        thread = body.get("conversation")
        thread = thread["id"] if isinstance(thread, dict) else thread
        before = self._stored.get(body.get("previous_response_id") or thread, [])
        self.asked.append(asked := Asked(form, body, dict(headers), [*before, *_history(items)]))
        say = self.script(asked)
        say = await say if inspect.isawaitable(say) else say
        name = f"{next(self._names):08d}"
        calls = [
            (call[2] if call[2:] else f"call_{name}_{at}", *call[:2])
            for at, call in enumerate(say.calls)
        ]
        whole, events = _WRITERS[form](name, say, calls, asked)
        self.whole = whole
        for key in filter(None, [whole.get("id"), thread]) if form == "responses" else ():
            self._stored[key] = [*asked.history, ("model", say.text)]
        if body.get("stream") or ":stream" in path:
            return "text/event-stream", list(map(event_bytes, events))
        return "application/json", [json.dumps(whole).encode()]


class Model(ScriptedModel, Threaded):
    """On loopback. `before_piece`, if set, is awaited with each piece of a stream."""

    before_piece = None

    def __init__(self, script=follow_plan, tls=None):
        ScriptedModel.__init__(self, script)
        app = web.Application(client_max_size=2**26)
        app.router.add_post("/{path:.*}", self._handle)
        Threaded.__init__(self, app, tls)

    async def _handle(self, request):
        if not request.path.endswith(tuple(_ENDINGS)):
            return web.json_response({"error": {"message": "no such route"}}, status=404)
        kind, pieces = await self.answer(request.path, request.headers, await request.json())
        if kind == "application/json":
            return web.Response(body=pieces[0], content_type=kind)
        await (stream := web.StreamResponse(headers={"Content-Type": kind})).prepare(request)
        for piece in pieces:
            await (self.before_piece(piece) if self.before_piece else asyncio.sleep(0))
            await stream.write(piece)
        return stream
