"""Finds secrets by their names and their shapes, in data and text, and puts `***` in their place.

This package knows nothing of calls. Whatever is logged, queued or sent as a notice goes through
`policy.redactor`, which uses it and also follows a secret into the values that are made from it.
"""
