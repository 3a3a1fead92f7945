"""Wiring and lifetime: of a pool, and of the process."""
