"""A request, a reply and a stream in each model API's format, as (format, is a stream, JSON)."""

_ARGS = '{"id": 1}'

_CALL = {"id": "c", "index": 0, "function": {"name": "f", "arguments": _ARGS}}
_CUSTOM = {"id": "d", "index": 1, "custom": {"name": "g", "input": "x"}}
_SAID = {"role": "assistant", "content": "a", "tool_calls": [_CALL, _CUSTOM]}
_CHAT = (
    {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "\ud83d"}]},
            {"role": "assistant", "function_call": _CALL["function"]},
            _SAID,
            {"role": "tool", "tool_call_id": "c", "content": "r"},
        ]
    },
    {"choices": [{"message": _SAID}]},
    [{"choices": [{"index": 0, "delta": _SAID}]}, {"choices": [{"finish_reason": "stop"}]}],
)

_ITEMS = [
    {"type": "message", "role": "assistant", "id": "m", "content": [{"text": "a"}]},
    {"type": "function_call", "id": "i", "call_id": "c", "name": "f", "arguments": _ARGS},
    {"type": "shell_call", "call_id": "d", "action": {"commands": ["ls"]}},
]
_RESPONSES = (
    {
        "instructions": "s",
        "conversation": {"id": "t"},
        "previous_response_id": "p",
        "input": [*_ITEMS, {"type": "function_call_output", "call_id": "c", "output": "r"}],
    },
    {"id": "r", "output": _ITEMS},
    [
        {"type": "response.created", "response": {"id": "r"}},
        {"type": "response.output_item.done", "item": _ITEMS[0]},
        {"type": "response.completed", "response": {"output": _ITEMS}},
    ],
)

_BLOCKS = [{"type": "text", "text": "a"}, {"type": "tool_use", "id": "c", "name": "f", "input": {}}]
_PIECE = {"type": "input_json_delta", "partial_json": _ARGS}
_MESSAGES = (
    {
        "system": "s",
        "metadata": {"user_id": "u_session_12345678"},
        "messages": [
            {"role": "user", "content": "q"},
            {"role": "assistant", "content": _BLOCKS},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c"}]},
        ],
    },
    {"content": _BLOCKS},
    [
        {"type": "content_block_start", "index": 0, "content_block": _BLOCKS[0]},
        {"type": "content_block_delta", "index": 0, "delta": {"text": "b"}},
        {"type": "content_block_start", "index": 1, "content_block": _BLOCKS[1]},
        {"type": "content_block_delta", "index": 1, "delta": _PIECE},
        {"type": "content_block_stop", "index": 1},
        {"type": "message_stop"},
    ],
)

_PARTS = [{"text": "a"}, {"functionCall": {"name": "f", "args": {}}, "thoughtSignature": "a-_="}]
_CANDIDATES = {"candidates": [{"content": {"parts": _PARTS}, "finishReason": "STOP"}]}
_GEMINI = (
    {
        "systemInstruction": {"parts": [{"text": "s"}]},
        "contents": [
            {"role": "model", "parts": _PARTS},
            {"parts": [{"function_response": {"name": "f", "response": {"n": 1.5}}}]},
        ],
    },
    [_CANDIDATES],
    [_CANDIDATES, {}],
)

_BY_FORMAT = {"chat": _CHAT, "responses": _RESPONSES, "messages": _MESSAGES, "gemini": _GEMINI}
EXAMPLES = [
    (name, kind == 2, examples[kind]) for kind in range(3) for name, examples in _BY_FORMAT.items()
]
