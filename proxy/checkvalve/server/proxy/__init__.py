"""The proxy port. It has its own processes, decides nothing, and re-routes to the gateway."""
