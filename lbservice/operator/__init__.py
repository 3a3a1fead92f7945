"""The operator's side: reading the whole fleet, and giving it orders. The daemon imports none of it."""
