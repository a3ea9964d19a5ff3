"""Tells a webhook of the queue's items: `notifier` says when, and `webhook` in which shape."""
