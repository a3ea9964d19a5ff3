"""Drafts a policy and its tests from a description of an API: OpenAPI, or an MCP server's tools.

`openapi` and `mcp_tools` read a source into the operations of `model`, and `naming` says what the
words in their names mean. `bounds` gives every write a hold or a limit, `resources` pairs writes
with their reads, `watching` picks the fields to compare, and `recovery` adds read-backs and undos.
`text`, `tests` and `files` write the draft out.
"""
