"""Which format a request has, and whose conversation its client says it is."""

import re
from urllib.parse import unquote

from checkvalve.core.http import Headers, Request
from checkvalve.wire.transcripts.anthropic import Messages
from checkvalve.wire.transcripts.base import Format, Transcript
from checkvalve.wire.transcripts.chat import Chat
from checkvalve.wire.transcripts.gemini import Gemini
from checkvalve.wire.transcripts.responses import Responses

# By the policy's `transcript`. Anthropic and Google also serve Chat Completions.
_FORMATS: dict[str, tuple[Format, ...]] = {
    "openai": (Chat(), Responses()),
    "anthropic": (Messages(), Chat()),
    "gemini": (Gemini(), Chat()),
}

# A stored response, Assistants' runs, Gemini's Interactions, and Claude on Vertex AI and Bedrock.
_UNREAD = re.compile(
    r"GET .*/responses/[^/]+"
    r"|POST .*(/threads(/[^/]+)?/runs|/submit_tool_outputs|/interactions|:(streamR|r)awPredict"
    r"|/model/.+/(invoke|converse)[-a-z]*)"
)


def brings_unread_calls(request: Request) -> bool:
    """Whether its reply may have tool calls for the agent to run, in a form that is not read."""
    return bool(_UNREAD.fullmatch(f"{request.method} {unquote(request.path).rstrip('/')}"))


def format_of(transcript: str, request: Request) -> Format | None:
    """None for the API's other routes, such as those for files or for counting tokens."""
    path, forms = unquote(request.path).rstrip("/"), _FORMATS[transcript]
    return next((f for f in forms if request.method == "POST" and path.endswith(f.endings)), None)


def own_names(headers: Headers, transcript: Transcript) -> list[str]:
    """What the client or the provider calls the conversation. A sub-agent's parent comes first."""
    if session := headers.get("X-Claude-Code-Session-Id"):
        names = [session, headers.get("X-Claude-Code-Agent-Id", "")]
    elif thread := headers.get("Thread-Id"):
        names = [headers.get("X-Codex-Parent-Thread-Id", ""), thread]
    else:
        names = [transcript.thread or headers.get("Session-Id", "")]
    return list(filter(None, names))
