"""Policies: how they are read, what they hold, and the pure function that applies them.

`loader` takes each file through `document` (YAML, with places), `shape` (the JSON Schema) and
`compiler`, and `linker` joins the files into a `model.Policy`. `decide` applies it to one call on
given facts. `redactor` masks a call's secrets by the policy's `redact`.
"""
