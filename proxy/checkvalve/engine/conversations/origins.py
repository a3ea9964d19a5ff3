"""Stores what `came_from` needs of a conversation, and only if a policy asks it.

Each piece is sealed once, under a keyed digest of its content. Each turn has a list of the pieces
before it, which is its parent's list and what its request has added. So a value keeps its source
when the client trims the history, or leaves it with the provider.
"""

from collections.abc import Sequence

from msgspec import Struct

from checkvalve.core.links import Link, Proposed
from checkvalve.core.origins import Speaker
from checkvalve.core.values import canonical
from checkvalve.engine import kept
from checkvalve.engine.context import Context
from checkvalve.engine.conversations import heard, linking, stored
from checkvalve.engine.conversations.stored import Sender, Turn
from checkvalve.engine.stages import Matched
from checkvalve.policy.model import Action, Api, Policy
from checkvalve.policy.origins.tracing import Conversation, Piece, Tracer
from checkvalve.store.base import Op
from checkvalve.wire.transcripts.base import Entry, Proposal, Transcript

_MOST_PIECES = 2000
_MOST_TEXT = 4 * 1024 * 1024  # characters of one conversation
_MOST_CACHED = 4 * _MOST_TEXT
_RENEW_AFTER = 3600.0  # pieces are kept this much longer than a list, and so outlast it


class Contents(Struct, omit_defaults=True):
    renewed_at: float
    pieces: dict[str, tuple[Speaker, int]] = {}  # by name, the oldest first, with each one's size
    lacks_proposals: bool = False
    lacks_results: bool = False


class _Cache(dict[str, Piece]):
    size = 0


def _any_asks(actions: Sequence[Action]) -> bool:
    return any(each.asks_origins for action in actions for each in action.expressions)


def are_asked_by(matched: Matched) -> bool:
    return are_asked(matched.policy) and _any_asks(matched.actions)


def are_asked_of(api: Api) -> bool:
    return _any_asks([api.default_action, *api.actions.values()])


def are_asked(policy: Policy) -> bool:
    if Contents not in policy.derived:
        policy.derived[Contents] = any(map(are_asked_of, policy.apis.values()))
    return bool(policy.derived[Contents])


def _contents_key(turn: str) -> str:
    return f"heard:{turn}"


def _piece_key(name: str) -> str:
    return f"piece:{name}"


async def _load(ctx: Context, names: Sequence[str]) -> dict[str, Piece]:
    cache = ctx.local(_Cache)
    found = {name: cache[name] for name in names if name in cache}
    keys = {_piece_key(name): name for name in names if name not in found}
    for key, piece in (await stored.load(ctx, list(keys), Piece)).items():
        if cache.size > _MOST_CACHED:
            cache.clear()
            cache.size = 0
        found[keys[key]] = cache[keys[key]] = piece
        cache.size += _size(piece)
    return found


def _size(piece: Piece) -> int:
    return 100 + len(piece.names) + sum(len(text) + 10 * len(path) for path, text in piece.fields)


async def tracer(ctx: Context, matched: Matched) -> Tracer | None:
    """None if the call's actions do not ask. Raises StoreError."""
    if not are_asked_by(matched):
        return None
    link = matched.call.link
    conversation = await _conversation(ctx, link)
    # A hold may outlast its conversation.
    is_too_late = conversation is None and matched.is_again and link and link.fit
    held = await kept.load(ctx, matched.call.id) if is_too_late else None
    return Tracer(conversation, held[1].origins if held and held[1].link == link else ())


async def _conversation(ctx: Context, link: Link | None) -> Conversation | None:
    """As the model had it when it made the proposal. Raises StoreError."""
    fit = link and link.fit
    if not fit or not (contents := await ctx.unseal(_contents_key(fit.turn), Contents)):
        return None
    found = await _load(ctx, list(contents.pieces))
    lost = {by for name, (by, _) in contents.pieces.items() if name not in found}
    return Conversation(
        [found[name] for name in contents.pieces if name in found],
        contents.lacks_proposals or "proposal" in lost,
        contents.lacks_results or bool(lost),
    )


async def keep(
    ctx: Context,
    sender: Sender,
    turn: Turn,
    parent: Turn | None,
    transcript: Transcript,
    *,
    is_large: bool,
) -> list[Op]:
    """Raises StoreError."""
    entries, now = transcript.entries, ctx.store.now()
    contents = await ctx.unseal(_contents_key(parent.id), Contents) if parent else None
    earlier = await _proposals(ctx, parent) if parent else []
    # A sub-agent's task is its parent's words. So is a summary that has replaced the history.
    is_delegated = "." in turn.run[len(turn.callers_run) + 1 :]
    has_spoken = transcript.is_partial or any(entry.role == "model" for entry in entries)
    has_read = contents and any(by == "result" for by, _ in contents.pieces.values())
    user: Speaker = "relayed" if is_delegated or (has_read and not has_spoken) else "user"
    if parent and contents:
        entries = _since(parent, entries)
        contents.lacks_proposals |= len(earlier) < len(parent.proposals)
    else:
        contents = await _inherited(ctx, sender, turn) if is_delegated else None
        contents = contents or Contents(now, lacks_proposals=transcript.is_partial)
        earlier = earlier if transcript.is_partial else []
    new = await ctx.background.compute(is_large, _named, ctx, turn, entries, earlier, user)
    if not (transcript.is_partial or is_delegated) and any(p.by == "system" for p in new.values()):
        # It is sent anew with each request, and may differ each time.
        contents.pieces = {n: p for n, p in contents.pieces.items() if p[0] != "system" or n in new}
    known = set(contents.pieces)
    contents.pieces |= {name: (piece.by, _size(piece)) for name, piece in new.items()}
    _trim(contents)
    if now - contents.renewed_at >= _RENEW_AFTER:
        new |= await _load(ctx, [name for name in contents.pieces if name not in new])
        contents.renewed_at, known = now, set()
    return [
        stored.put(ctx, _contents_key(turn.id), contents),
        *(
            ctx.vault.put(_piece_key(name), piece, stored.KEEP + _RENEW_AFTER)
            for name, piece in new.items()
            if name in contents.pieces and name not in known
        ),
    ]


def _named(
    ctx: Context, turn: Turn, entries: Sequence[Entry], earlier: Sequence[Proposal], user: Speaker
) -> dict[str, Piece]:
    return {
        ctx.vault.name(turn.believer, each.by, each.tool, each.names, canonical(each.fields)): each
        for each in heard.pieces(entries, earlier, user)
    }


def _since(parent: Turn, entries: Sequence[Entry]) -> list[Entry]:
    """The system's text, and all from the parent's reply on.

    What the client has put further back, such as a summary, nobody has typed.
    """
    replies = [at for at, entry in enumerate(entries[:-1]) if entry.role == "model"]
    ids = set(filter(None, parent.proposals))
    own = [at for at in replies if any(each.id in ids for each in entries[at].proposals)]
    start = max(own or replies, default=0)
    return [*(entry for entry in entries[:start] if entry.role == "system"), *entries[start:]]


async def _proposals(ctx: Context, turn: Turn) -> list[Proposal]:
    """A request need not repeat them."""
    keys = [stored.args_key(turn.id, slot) for slot in range(len(turn.proposals))]
    found = await stored.load(ctx, keys, Proposed)
    return [Proposal(each.id, each.name, each.args) for each in found.values()]


async def _inherited(ctx: Context, sender: Sender, turn: Turn) -> Contents | None:
    """A sub-agent may use what its parent could."""
    above = turn.run.rpartition(".")[0]
    for proposal, _ in await linking.open_proposals(ctx, sender):
        if proposal.run == above:
            return await ctx.unseal(_contents_key(proposal.turn), Contents)
    return None


def _trim(contents: Contents) -> None:
    """Results go first, and the oldest first. Losing a piece never gives a value a source."""
    pieces = contents.pieces
    size = sum(size for _, size in pieces.values())
    for name in sorted(pieces, key=lambda name: pieces[name][0] not in ("result", "relayed")):
        if size <= _MOST_TEXT and len(pieces) <= _MOST_PIECES:
            return
        by, freed = pieces.pop(name)
        size -= freed
        contents.lacks_results = True
        contents.lacks_proposals |= by == "proposal"
