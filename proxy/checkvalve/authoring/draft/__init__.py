"""Drafts a policy and its tests from a description of an API: OpenAPI, or an MCP server's tools.

Each source is read into the operations of `model`. `bounds` gives every write a hold or a limit,
`resources` pairs writes with their reads, `watching` picks the fields to compare, and `recovery`
adds read-backs and undos. `text`, `tests` and `files` write the draft out.
"""
