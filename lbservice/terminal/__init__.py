"""What every command shares: its flags' values, its output, its exit codes and the name of its user."""
