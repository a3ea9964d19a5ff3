"""`--conversations`: reads the traffic of model APIs, and gives each conversation a run.

A *turn* is one request to a model, with its reply. The reply leaves *marks*, such as the ids of its
proposals, and a later request that echoes one goes on from that turn. A proposal is *open* until
then, and a call to any other API is *linked* to the open proposal that caused it.

    a model's request    `asking` reads it, `threads` finds its turn, `brief` adds the notes
    its reply            `listening` stores the proposals before the agent has them
    any other call       `linking` finds its proposal by the rules in `fitting`,
                         and `outcomes` stores what came of it for the next turn

`stored` has what is kept for this. `origins` keeps more if a policy asks where a value came from.
"""
