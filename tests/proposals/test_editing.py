"""A reply that clients could read in more than one way has no calls to judge: it is unreadable."""

import json

import pytest

from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Bounds, Headers
from checkvalve.wire.transcripts.editing.drafts import Draft
from checkvalve.wire.transcripts.formats import Chat, Gemini, Messages, Responses
from tests.support.model import event_bytes


def draft_of(form, reply):
    """A list is a stream."""
    is_stream = isinstance(reply, list)
    kind = "text/event-stream" if is_stream else "application/json"
    draft = Draft(form(), Headers({"Content-Type": kind}), Bounds(size=5000))
    pieces = reply if is_stream else [json.dumps(reply).encode()]
    passed = [draft.feed(p if isinstance(p, bytes) else event_bytes(p)) for p in pieces]
    assert b"shell" not in b"".join(passed)
    return draft


def delta(*calls, index=0, **more):
    return {"choices": [{"index": index, "delta": {"tool_calls": list(calls)}, **more}]}


def piece(name="shell", args="{}", **more):
    return {"index": 0, "function": {"name": name, "arguments": args}, **more}


def block(kind, index=0, **more):
    return {"type": f"content_block_{kind}", "index": index, **more}


def item(kind, call, index=0):
    return {"type": f"response.output_item.{kind}", "output_index": index, "item": call}


def completed(*output):
    return {"type": "response.completed", "response": {"id": "r", "output": list(output)}}


def candidate(*parts, **more):
    return {"content": {"parts": list(parts)}, "finishReason": "STOP", **more}


END = delta(finish_reason="tool_calls")
USE = {"type": "tool_use", "id": "t", "name": "shell", "input": {}}
START, STOPS = block("start", content_block=USE), [block("stop"), {"type": "message_stop"}]
JSON = block("delta", delta={"type": "input_json_delta", "partial_json": '{"a": 1}'})
CALL = {"type": "function_call", "call_id": "c", "name": "shell", "arguments": '{"a": 1}'}
OTHER = {**CALL, "arguments": '{"a": 2}'}
PIECE = {"type": "response.function_call_arguments.delta", "output_index": 0, "delta": "{}"}
PART = {"functionCall": {"name": "shell", "args": {"a": 1}}}


@pytest.mark.parametrize(
    ("form", "reply", "cause"),
    [
        (Chat, [delta(piece("sh")), delta(piece("ell", "")), END], "named more than once"),
        (Chat, [delta(piece(id="a")), delta(piece("", id="b")), END], "share one index"),
        (Chat, [delta(piece()), END, delta(piece("", "x"))], "after the reply's end"),
        (Chat, [delta(piece(), index=1), END], "choice other than its first"),
        (Chat, [delta(piece("")), END], "has no name"),
        (Chat, [delta(piece(id="a"), piece(id="a", index=1)), END], "the same id"),
        (Chat, [delta({"function": {"name": "shell"}}), END], "whose it is"),
        (Chat, [delta(piece(custom={"name": "x"})), END], "two kinds"),
        (Chat, [delta(message={"tool_calls": [piece()]}), END], "outside a delta"),
        (Chat, ["[DONE]", delta(piece()), END], "after its end"),
        (Chat, [json.dumps(delta(piece())).encode() + b"\n\n"], "no event"),
        (Chat, [b'data: {"a": "\xff"}\n\n'], "not UTF-8"),
        (Chat, [delta(piece(args="x" * 5000))], "--max-body"),
        (Chat, {"choices": [{"message": {}}, {"message": {"tool_calls": [piece()]}}]}, "choice"),
        (Chat, {"choices": [{"message": {"tool_calls": [1], "function_call": {"a": 1}}}]}, "both"),
        (Chat, {"answer": "shell"}, "shape of Chat Completions"),
        (
            Messages,
            [block("start", content_block={**USE, "input": {"a": 2}}), JSON, *STOPS],
            "twice",
        ),
        (Messages, [START, block("stop"), JSON, *STOPS], "overlap"),
        (Messages, [START, {**JSON, "index": 1}, *STOPS], "overlap"),
        (Messages, [{**START, "index": 3}, *STOPS], "overlap"),
        (Messages, [START, block("delta", delta={"type": "text_delta"}), *STOPS], "another kind"),
        (Messages, [{"type": "message_start", "message": {"content": [USE]}}], "first event"),
        (Messages, [START, b"event: ping\ndata: %b\n\n" % json.dumps(JSON).encode()], "its type"),
        (Responses, [item("done", CALL), completed(OTHER)], "disagree"),
        (Responses, [item("done", CALL), completed({"type": "message"})], "disagree"),
        (Responses, [item("done", CALL), item("done", OTHER), completed()], "disagree"),
        (Responses, [item("added", {**CALL, "name": "x"}), completed(CALL)], "disagree"),
        (Responses, [item("added", CALL), completed()], "disagree"),
        (Responses, [PIECE, item("done", CALL), completed(CALL)], "disagree"),
        (Gemini, {"candidates": [candidate(), candidate(PART)]}, "other than its first"),
        (Gemini, {"candidates": [candidate({**PART, "function_call": {}})]}, "two tool calls"),
        (
            Gemini,
            [{"candidates": [candidate({"functionCall": {"name": "a", "willContinue": 1}})]}],
            "pieces",
        ),
    ],
)
def test_what_has_no_single_reading_is_unreadable(form, reply, cause):
    with pytest.raises(Unreadable, match=cause):
        draft_of(form, reply).calls()


@pytest.mark.parametrize(
    ("form", "reply", "name", "args"),
    [
        (
            Chat,
            [{"choices": [{"delta": {"function_call": piece()["function"]}}]}, END],
            "shell",
            {},
        ),
        (Chat, [delta(piece(args={"a": 1}), finish_reason="stop")], "shell", {"a": 1}),
        (
            Chat,
            [delta({"id": "a", "custom": {"name": "shell", "input": "ls"}}), END],
            "shell",
            {"input": "ls"},
        ),
        (Chat, [delta(piece()), event_bytes(END).strip()], "shell", {}),
        (Messages, [START, *STOPS], "shell", {}),
        (Messages, {"content": [{**USE, "input": '{"a": 1}'}]}, "shell", None),
        (Responses, [completed(CALL)], "shell", {"a": 1}),
        (Responses, [item("done", CALL), completed()], "shell", {"a": 1}),
        (Responses, {"output": [{"type": "shell_call", "action": {"a": 1}}]}, "shell", {"a": 1}),
        (Responses, {"output": [{"type": "new_call", "call_id": "c", "a": 1}]}, "new", {"a": 1}),
        (Gemini, [{"candidates": [candidate({"function_call": {"name": "shell"}})]}], "shell", {}),
    ],
)
def test_the_less_common_shapes_are_judged_and_can_be_refused(form, reply, name, args):
    draft = draft_of(form, reply)
    assert [(call.name, call.args) for call in draft.calls()] == [(name, args)]
    edited = draft.rest(["Not that."])
    assert b"Not that." in edited and name.encode() not in edited
    again = [edited] if isinstance(reply, list) else json.loads(edited)
    assert draft_of(form, again).calls() == []


def test_the_providers_own_tools_are_no_proposals():
    hosted = {"type": "shell_call", "call_id": "c", "action": {"commands": []}}
    output = [hosted, {"type": "shell_call_output", "call_id": "c"}, {"type": "web_search_call"}]
    assert draft_of(Responses, {"output": output}).calls() == []


@pytest.mark.parametrize("is_stream", [False, True])
def test_geminis_signature_in_chat_moves_to_the_first_call_that_stays(is_stream):
    signed = {"extra_content": {"google": {"thought_signature": "c2ln"}}}
    calls = [piece(id="a", **signed), piece(id="b", index=1)]
    whole = {"choices": [{"message": {"tool_calls": calls}}]}
    draft = draft_of(Chat, [delta(*calls, finish_reason="tool_calls")] if is_stream else whole)
    draft.calls()
    (choice,) = json.loads(draft.rest(["No.", ""]).removeprefix(b"data: "))["choices"]
    (call,) = choice["delta" if is_stream else "message"]["tool_calls"]
    assert (call["id"], call["extra_content"]) == ("b", signed["extra_content"])
