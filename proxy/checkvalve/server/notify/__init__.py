"""Tells a webhook of the queue's items.

`notifier` says when, `endings` finds the items that have left the queue, and `webhook` gives a
notice its shape.
"""
