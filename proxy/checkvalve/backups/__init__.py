"""Backups, and noticing a store that has forgotten what it knew.

A store's *identity* is a key in it, and its *mark* is the time of its last logged change. A
*witness* is a copy of both in a server's home folder, which shows up a store that was emptied,
replaced or put back. The identity then gets a *problem*, and the *fence*, which is part of every
commit, lets nothing be stored until an operator restores a backup or accepts the store. Both end in
`aftermath`, which makes unknown whatever may have happened in the time that was lost.
"""
