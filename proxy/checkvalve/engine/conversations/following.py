"""Where a call enters this package: once for its run, and once for its reply."""

import logging
from dataclasses import dataclass

from checkvalve.core.call import Call
from checkvalve.core.errors import StoreError, Unreadable
from checkvalve.engine.context import Context
from checkvalve.engine.conversations import asking, listening, outcomes
from checkvalve.engine.conversations.stored import Sender
from checkvalve.engine.ports import Client
from checkvalve.engine.stages import Matched
from checkvalve.engine.state.records import Record
from checkvalve.wire.transcripts.base import Format

log = logging.getLogger(__name__)


@dataclass
class Following:
    """A `stages.Follower`."""

    sender: Sender
    asked: asking.Asked | None = None
    problem: Exception | None = None

    async def read_question(
        self, ctx: Context, call: Call, form: Format, body: bytes | None
    ) -> None:
        """Gives a model's call its conversation's run. Raises nothing."""
        try:
            self.asked = await asking.ask(ctx, self.sender, call.id, form, call.request, body)
            call.run = call.memory_from = self.asked.turn.run
        except Unreadable as error:
            self.problem = error
        except StoreError:
            return
        except Exception:
            log.exception("the conversation of call %s could not be followed", call.id)
            self.problem = Unreadable("Checkvalve had an internal error.")

    def wrap(self, ctx: Context, matched: Matched, record: Record, client: Client) -> Client:
        if self.problem:
            listening.say_unreadable(ctx, matched, record, self.problem)
        if self.asked:
            return listening.Listener(ctx, matched, record, self.asked, client)
        if (link := matched.call.link) and link.fits:
            return outcomes.Reporter(ctx, matched, self.sender, link, client)
        return client
