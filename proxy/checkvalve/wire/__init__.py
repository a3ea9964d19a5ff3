"""From bytes to the parts of a call, and from a refusal to bytes. No I/O.

`payload` decodes a request once, `protocols` finds the operations inside it, and `dialects` words
a refusal so that each SDK shows it and does not retry.
"""
