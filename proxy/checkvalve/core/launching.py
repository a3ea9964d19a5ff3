"""The names by which `run` and a server talk when `run` has only an agent's token."""

SERVER_PATH = "/_checkvalve/server"
SUMMARY_PATH = "/_checkvalve/summary"
GATEWAY_PORT_HEADER = "Checkvalve-Gateway-Port"  # in the admin port's refusal of an agent's token
