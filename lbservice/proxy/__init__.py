"""Proxying: accept a client, race dials for it, and move its bytes."""
