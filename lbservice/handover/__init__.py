"""Passing live sockets from one process to the next. docs/handover.md describes the formats."""
