"""Finds the turn that a request goes on from, and so its conversation.

A mark is an id that the reply had or, failing that, a digest of what was said. Two conversations
may leave the same one: some servers call every proposal `call_0`, and many people say hello. Such a
mark is *contested*, and leads nowhere.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from checkvalve.core.ids import digest
from checkvalve.core.links import Place
from checkvalve.engine.context import Context
from checkvalve.engine.conversations import fitting, linking, stored
from checkvalve.engine.conversations.stored import Sender, Turn
from checkvalve.store.base import Entry as StoreEntry
from checkvalve.store.base import Put
from checkvalve.wire.transcripts.base import Entry, Proposal, Transcript

_LOOK_BACK = 6  # replies; the newest that is known decides
_MOST_IDS = 8  # of one reply
_LONGEST_RUN = 128
_CONTESTED = b""


class Found(NamedTuple):
    turn: Turn
    parent: Turn | None
    is_answer: bool  # the request has the results of the parent's proposals
    invented: list[str]  # marks for the ids that the client gave those, if the provider gave none


def _mark(ctx: Context, sender: Sender, *parts: object) -> str:
    return f"mark:{ctx.vault.name(sender.agent, *parts)}"


def id_marks(ctx: Context, sender: Sender, ids: Sequence[str]) -> list[str]:
    """They hold in any run of the agent, so that a conversation outlasts a restart."""
    return [_mark(ctx, sender, "id", each) for each in dict.fromkeys(ids) if each]


def ids_of(proposals: Sequence[Proposal]) -> list[str]:
    return [each for proposal in proposals for each in (proposal.id, proposal.other_id)]


def text_marks(
    ctx: Context,
    sender: Sender,
    before: Sequence[Entry],
    said: str,
    proposals: Sequence[Proposal],
    *,
    is_echo: bool = False,
) -> list[str]:
    """For a reply to these entries. A client that keeps only the text has dropped the results.

    A reply that this store never saw has contested nothing, and many chats end in "Thanks". So a
    request must also agree on the exchange before, if it still has one.
    """
    user = latest_user(before)
    last = before[-1].text if proposals and before else ""
    made = [(proposal.name, proposal.args) for proposal in proposals]
    content = digest(*("".join(text.split()) for text in (user, last, said)), made)
    run, hint = sender.run if sender.is_named else "", sender.request or sender.trace
    earlier = _earlier_reply(before)
    return [
        _mark(ctx, sender, "text", run, content, context, each)
        for context in dict.fromkeys([earlier] if is_echo else [earlier, ""])
        for each in dict.fromkeys([hint, ""])
    ]


def _earlier_reply(entries: Sequence[Entry]) -> str:
    """The model's last line before the user's latest message. Clients reshape the rest."""
    asked = [at for at, entry in enumerate(entries) if entry.role == "user" and entry.text]
    replies = (e for e in reversed(entries[: max(asked, default=0)]) if e.role == "model")
    text = next(filter(None, (entry.text.strip() for entry in replies)), "")
    return "".join(text.rpartition("\n")[2].split())


def name_mark(ctx: Context, sender: Sender, names: Sequence[str]) -> str:
    """Leads to the latest turn of a conversation that its client has named."""
    return _mark(ctx, sender, "name", sender.run if sender.is_named else "", names)


def latest_user(entries: Sequence[Entry]) -> str:
    return next((e.text for e in reversed(entries) if e.role == "user" and e.text), "")


def marked(mark: str, turn: Turn, was: StoreEntry | None) -> Put:
    whose = digest(turn.believer).encode()
    is_free = was is None or was.value.endswith(whose)
    return Put(mark, b"%b %b" % (turn.id.encode(), whose) if is_free else _CONTESTED, stored.KEEP)


def _echoes(ctx: Context, sender: Sender, transcript: Transcript) -> Iterator[tuple[str, bool]]:
    """The marks that the request may echo, the newest first, each with whether it is an id."""
    entries = transcript.entries
    answered = [entry.id for entry in transcript.news if entry.role == "result"][:_MOST_IDS]
    yield from ((mark, True) for mark in id_marks(ctx, sender, answered))
    replies = [at for at in reversed(range(len(entries))) if entries[at].role == "model"]
    with_ids = [at for at in replies[_LOOK_BACK:] if entries[at].proposals][:1]
    for at in (*replies[:_LOOK_BACK], *with_ids):
        entry = entries[at]
        ids = [*ids_of(entry.proposals)[:_MOST_IDS], entry.id]
        yield from ((mark, True) for mark in id_marks(ctx, sender, ids))
        if at in replies[:2]:
            texts = text_marks(ctx, sender, entries[:at], entry.text, entry.proposals, is_echo=True)
            yield from ((mark, False) for mark in texts)
    yield from ((mark, True) for mark in id_marks(ctx, sender, [transcript.previous]))


async def find(
    ctx: Context, sender: Sender, call_id: str, transcript: Transcript, names: Sequence[str]
) -> Found:
    """Raises StoreError."""
    echoes = dict(_echoes(ctx, sender, transcript))
    marks = [*echoes, *([name_mark(ctx, sender, names)] if names else ())]
    entries = dict(zip(marks, await ctx.store.read(marks) if marks else [], strict=True))
    leads = {mark: e.value.decode().split() for mark, e in entries.items() if e and e.value}
    # A name, or else an id, says which conversation it is. A text may then say which turn.
    surest = min(leads, key=lambda mark: (mark in echoes, not echoes.get(mark)), default="")
    mark = next((mark for mark, lead in leads.items() if lead[1] == leads[surest][1]), "")
    parent = await ctx.unseal(stored.turn_key(leads[mark][0]), Turn) if mark else None
    user = latest_user(transcript.news) or (parent and parent.user)
    user = stored.clipped(user or latest_user(transcript.entries))
    callers_run = parent.callers_run if parent and not sender.is_named else sender.run
    if names:
        run = _below(callers_run, [f"chat_{ctx.vault.name('chat', n)[:12]}" for n in names])
    elif parent:
        run = _below(callers_run, parent.run[len(parent.callers_run) + 1 :].split("."))
    else:
        above = await _delegator(ctx, sender, transcript)
        callers_run = above.callers_run if above else callers_run
        run = _below(above.run if above else callers_run, [f"chat_{call_id[-12:]}"])
    if parent and names and surest in echoes and parent.run != run:
        parent = None  # the client has copied another conversation's history into a new one
    if parent is None:
        return Found(
            Turn(call_id, run, callers_run, run, Place(call_id), user=user), None, False, []
        )
    turn = Turn(call_id, run, callers_run, parent.believer, parent.place.next(), parent.id, user)
    answered = [entry.id for entry in transcript.news if entry.role == "result"]
    invented = id_marks(ctx, sender, answered if not any(parent.proposals) else ())
    is_answer = mark in echoes or bool(answered)
    return Found(turn, parent, is_answer, [each for each in invented if not entries.get(each)])


async def _delegator(ctx: Context, sender: Sender, transcript: Transcript) -> stored.Open | None:
    """The open proposal that has started this conversation as a sub-agent, if that is plain."""
    candidates = await linking.open_proposals(ctx, sender)
    near = linking.nearby(sender, candidates)[1]
    task = fitting.text_value(latest_user(transcript.entries))
    found = [
        proposal
        for proposal, _ in near or ([] if sender.request else candidates)
        # Another customer may well ask what this one has asked.
        if task and [task] in proposal.values and (near or task != proposal.user)
    ]
    return found[0] if len({proposal.run for proposal in found}) == 1 else None


def _below(run: str, names: Sequence[str]) -> str:
    """Sub-agents that are nested too deep for a name share their parent's run."""
    for name in filter(None, names):
        run = f"{run}.{name}" if len(run) + len(name) < _LONGEST_RUN else run
    return run
