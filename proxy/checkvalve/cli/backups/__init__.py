"""The commands for a store as a whole."""
