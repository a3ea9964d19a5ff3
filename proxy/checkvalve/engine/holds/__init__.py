"""Holds. A held call is stored with its exact request, and judged again after its approval.

`quorum` says whose approvals it needs, and `decisions` keeps each one for the queue's history.
A *waiver* is an approval that is given in advance: a call that `waivers` covers is never held.
"""
