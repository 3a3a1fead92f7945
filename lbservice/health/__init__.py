"""Health checks: one agent for each server, and the probes that it runs."""
