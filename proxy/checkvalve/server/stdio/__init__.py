"""MCP over stdio: the gateway's end of `mcp run`.

The wrapper (`launch/stdio.py`) only moves lines. `door` accepts its link. `link` turns each line of
the client into a call for the engine, and `wrapped` is the upstream to which the engine sends it.
A process that has no link to a server, and needs one for a read or an undo, asks the process that
has through the store: see `letters`.
"""
