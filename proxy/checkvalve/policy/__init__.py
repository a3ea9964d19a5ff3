"""Policies: how they are read, what they hold, and the pure function that applies them.

`loader` takes the files through `reading` (YAML and its shape) and `compiling` into a
`model.Policy`. `decide` applies that to one call on given facts. `redactor` masks a call's secrets
by the policy's `redact`.
"""
