"""The HTTP ends of the engine: `handler` and `client` face the agent, `upstream` the tool API."""
