"""Sources of server lists, and the rules on who owns a pool's list."""
