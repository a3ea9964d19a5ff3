"""The listeners around the engine.

A request comes in at `proxy`, which hands it on, or at `gateway`, which gives it to the engine and
sends what that allows. `stdio` carries the messages of `mcp run`, and `capacity` bounds them all.
`admin` serves people, `telemetry` and `notify` report, and `process` keeps the processes running on
one policy.
"""
