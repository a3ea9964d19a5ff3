"""Policies for the tools that an agent runs itself: `upstream: model` and `match: tool NAME`."""
