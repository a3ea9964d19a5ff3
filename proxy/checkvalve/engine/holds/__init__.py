"""Holds. A held call is stored with its exact request, and judged again after its approval."""
