"""The admin API, and the console that is served from it. `api` has the list of routes."""
