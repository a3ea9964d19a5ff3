"""`trace`: `finding` gathers the calls, and `timeline` and `why` put them into words."""
