"""What outlasts a restart: history, drains and saved lists."""
