"""What the interceptor tells the gateway about a request."""

import hmac
import json
from dataclasses import dataclass, field

NOTE_HEADER = "Checkvalve-Note"
AGENT_HEADER = "Checkvalve-Agent"
RUN_HEADER = "Checkvalve-Run"
TOKEN_HEADER = "Checkvalve-Token"

# With a 407. git, among others, sends the credentials in its proxy URL only once it is asked.
CHALLENGE = {"Proxy-Authenticate": 'Basic realm="Checkvalve"'}
NO_TOKEN = f"Checkvalve needs the agent's token, as the proxy password or in {TOKEN_HEADER}."


@dataclass(slots=True)
class Note:
    """What the interceptor knows of a request, and passes to the gateway in a header."""

    address: str
    origin: str = ""  # empty if the agent asked the proxy for the gateway itself
    user: str = ""  # the proxy user name: AGENT or AGENT+RUN
    token: str = field(default="", repr=False)
    can_challenge: bool = False  # the client speaks to a proxy, and has given it no credentials
    refusal: tuple[str, str] | None = None  # the verdict and reason to answer with
    question: bool = False  # no call: the interceptor only asks whether the token is good
    visit: tuple[str, str] | None = None  # with a question: an unknown host to log, and its verdict

    def encode(self, secret: str) -> str:
        return f"{secret} {json.dumps([getattr(self, name) for name in self.__slots__])}"

    @staticmethod
    def decode(header: str, secret: str) -> "Note | None":
        given, _, text = header.partition(" ")
        if not hmac.compare_digest(given.encode(errors="replace"), secret.encode()):
            return None
        return Note(*json.loads(text))
