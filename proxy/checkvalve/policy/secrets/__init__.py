"""`secrets()` and `secrets(value)` in expressions. `masking.scanner` does the finding."""
