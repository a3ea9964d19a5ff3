"""`mcp install`: puts `checkvalve mcp run` in front of each stdio server of an MCP client.

`formats` reads and edits a configuration in JSON, JSON with comments or TOML. `install` decides
what changes, gives each server a policy, and takes it all back.
"""
