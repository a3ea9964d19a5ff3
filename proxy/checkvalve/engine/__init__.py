"""Carries a call from the agent to the upstream and back. Start reading in `pipeline`.

A call passes three stages, each with a type in `stages`. It is *matched* to an action, *judged* on
facts, and *committed* to the store. Only then is it sent.

The folders, each of which uses only those after it:

- `admin`: what reviewers and operators do. No call passes through it.
- `rollback`: takes a run's writes back.
- `proposals`: judges the tool calls in a model's reply, before the agent has them.
- `retries`: answers a call from an earlier equal one, and settles unknown outcomes.
- `holds`: parks a call for a person.
- `send`: commits, forwards and settles.
- `request`: reads a request, and finds its action.
- `conversations`: follows the traffic of model APIs, and links a call to what caused it.
- `guards`: one module for each thing that a policy can ask for.
- `accounts`: tells a retry under a refreshed token from another account's call.
- `upstream`: the exchanges with tool APIs.
- `state`: the records of calls and runs, and the store keys that several folders share.
"""
