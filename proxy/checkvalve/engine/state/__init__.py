"""What the engine keeps in the store about calls and runs.

`keys` names their keys. A feature with data of its own, such as waivers, names those itself.

Each write has a `Record`, which changes only through a `Transaction` that the `Ledger` commits
together with its event and with all else that follows from the change.
"""
