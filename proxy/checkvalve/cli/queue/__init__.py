"""The `queue` commands. Like any client of the admin API, they work on its JSON."""
