"""Starts an agent with its traffic pointed at Checkvalve.

`environment` sets the proxy and CA variables, and `shims` steer the clients that ignore those.
`on_demand` starts a server if none is up, and `remote` joins one with only an agent's token.
`doctor` tries each installed client, with `clients`, `runtimes`, `fixes` and `recipes`.
`stdio` is the wrapper of `mcp run`, `children` starts the MCP servers of an agent, and `confine`
leaves a command no other way out. `configs` is `mcp install`.
"""
