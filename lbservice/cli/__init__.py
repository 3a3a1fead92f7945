"""The operator's commands. The daemon imports none of this."""
