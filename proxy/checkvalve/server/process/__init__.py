"""A server's processes: their sockets, the children, and one policy for all of them."""
