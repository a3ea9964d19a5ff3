"""The traffic of model APIs, in terms that do not depend on the provider.

A request holds a *transcript*: what the system, the user, the model and the tools have said. A
reply holds the model's text and its *proposals*, which are the tool calls that it asks for. Each
format is one module with one `Format`. `formats` picks the one for a request, and `replies` feeds
it a reply.
"""
