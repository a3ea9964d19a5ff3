"""Drafts a policy from calls that were seen to work, and reports what shadow mode let through."""
