"""All that the engine keeps in the store.

`keys` names every key. Each write has a `Record`, which changes only through a `Transaction` that
the `Ledger` commits together with its event and with all else that follows from the change.
"""
