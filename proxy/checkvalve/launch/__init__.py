"""Starts an agent with its traffic pointed at Checkvalve.

`environment` sets the proxy and CA variables, and `shims` steer the clients that ignore those.
`on_demand` starts a server if none is up, and `doctor` tries each installed client.
"""
