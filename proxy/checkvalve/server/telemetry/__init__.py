"""Metrics, spans and log lines. Each is made from a call's record once the call is over."""
