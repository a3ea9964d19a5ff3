"""Starts an agent with its traffic pointed at Checkvalve.

`environment` sets the proxy and CA variables, and `shims` steer the clients that ignore those.
`on_demand` starts a server if none is up, and `doctor` tries each installed client.
`stdio` is the wrapper of `mcp run`, `children` starts the MCP servers of an agent, and `confine`
leaves a command no other way out.
"""
