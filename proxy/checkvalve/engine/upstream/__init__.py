"""Exchanges with tool APIs: time-outs and the circuit breaker, and Checkvalve's own requests."""
