"""The event log: what happened to each call, and the facts that each decision saw.

`events` has every shape that the log holds. `facts` and `request` each write one part of a
decision's event and read it back for a replay, in which what was masked or cut short is `lost`.
`seals` chains the events with a keyed hash, and `verify` checks that chain.
"""
