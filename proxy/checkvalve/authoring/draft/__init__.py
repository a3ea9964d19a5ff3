"""Drafts a policy and its tests from a description of an API: OpenAPI, or an MCP server's tools.

Each source is read into the operations of `model`. `resources` pairs writes with their reads, and
`text`, `tests` and `files` write the draft out.
"""
