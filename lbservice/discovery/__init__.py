"""Sources of server lists, and of fleet-wide drains."""
