"""One module for each thing that a policy can ask for.

Most define a `GUARD`: the steps of a call's way in which they take part (see `stages.Guard`).
`registry` lists those in the order in which they run. `locks` and `state` have none, as they
gather facts for the evaluation itself.
"""
