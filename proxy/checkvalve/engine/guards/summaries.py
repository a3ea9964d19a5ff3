"""`summary`: the agent gets a shorter reply, as long as that keeps what the policy says it must."""

from checkvalve.engine.context import Context
from checkvalve.engine.stages import Committed, Guard, Inspection, Result
from checkvalve.eventlog.events import SummaryUse

SUMMARY_HEADER = "Checkvalve-Summary"


def _inspect(ctx: Context, sent: Committed, reply: Inspection, result: Result) -> None:
    if (summary := sent.action.summary) and result.reply and len(reply.scopes) == 1:
        value, lost = summary.shorten(reply.scopes[0])
        shown = sent.redactor.seeing(reply.scopes).text(lost) if lost else None
        result.summary_use = SummaryUse(not lost, shown, summary.name)
        if not lost:
            result.summary = sent.message.summarised(result.reply, value)
            result.summary.headers[SUMMARY_HEADER] = summary.name


GUARD = Guard(lambda policy, api, action, effect: action.summary, inspect=_inspect)
