"""Finds the tool calls in a model's reply, and puts text in the place of those that are refused.

The readers one level up follow a conversation as well as they can. These editors are strict, as a
call that a client could read in another way than they do would run unjudged. Each format has one
`Editor`, and `drafts` takes a reply's bytes to it and back.
"""
