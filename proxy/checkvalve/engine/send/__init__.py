"""The one way to the upstream, for reads, writes and undos.

`commit` stores the intent. `forward` sends the request and relays its reply, all but the last
piece. `settle` stores the outcome, and only then does the agent get that piece, so that its next
call meets a store that knows of this one.
"""
