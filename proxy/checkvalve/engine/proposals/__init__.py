"""`upstream: model`: judges the tool calls in a model's reply, before the agent has them.

Each proposal becomes a call of its own, which takes the pipeline like any other. Only the last
step differs: in place of being sent, it is *handed* to the agent.

    a model's request    `results` settles the calls that it answers,
                         and `restoring` gives the provider back the calls that were refused
    its reply            `gate` keeps back the proposals, and `judging` gets a verdict for each
    each proposal        `handing` leaves it open until its result comes
"""
