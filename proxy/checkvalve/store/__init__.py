"""Shared state behind one narrow interface, on Redis or SQLite.

`base` defines it: read some keys, or commit a list of operations, all or none. An `Expect` among
them makes the commit fail if a key has changed since it was read. `vault` encrypts values.
"""
