"""From a request to a matched call. `parse` is the way in.

`routing` finds the API, `body` takes the body in, `identity` says whose call it is, and `matching`
finds the action. One request can have several *readings*: each operation of a batch, and each way
in which a server might route it. The strictest verdict among them counts.

`placing` moves a call to a child run, which `child_runs` or its conversation names. `crowding`
notices a run that should be divided in that way.
"""
