"""What happens when a call comes again, or when nobody knows how it ended.

`repeats` answers a connection from the record of an equal call. `read_back` asks the upstream
whether a write with an unknown outcome took effect. `tasks` follows an MCP task to its end.
"""
