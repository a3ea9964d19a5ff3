"""`run --confine`: starts the command under bubblewrap, with Checkvalve as its only way out.

The command gets its own network, which has nothing but loopback, and its own processes. `mounts`
says which files it sees and may change. `inside` is the first program in there: it opens the proxy
and gateway ports on that loopback and hands their sockets out to `sandbox`, which carries each
connection to the real port.
"""
