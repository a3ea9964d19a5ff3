"""Bounds on connections, open calls and memory, shared so that no agent can crowd out the rest."""
