"""The web console: the files in `static`, and the sessions by which a browser uses the admin API.

A **ticket** is in the link that `checkvalve console` prints. It works once, and buys a **session**,
which stands for the token that asked for it. The browser sends that as a header. There is no
cookie, so another site has nothing to ride on.
"""
