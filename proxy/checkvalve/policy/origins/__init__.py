"""`came_from` and `links`: whether a value was named by someone whom the policy trusts. No I/O.

A *piece* is one message, proposal or tool result of a conversation. A *place* is where in a piece
a value stands, and a *source* is a policy's name for the places that it trusts.

    `matching`   when a text or a field holds a value
    `links`      finds the URLs in a value
    `sources`    which places a source means
    `tracing`    goes through the pieces, and keeps the answers for the reviewer and the log
    `asking`     hands one call's conversation to the CEL function
    `words`      says where a value was seen

`engine.conversations.heard` makes the pieces, and `engine.conversations.origins` stores them.
"""
