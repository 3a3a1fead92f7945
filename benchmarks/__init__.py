"""Benchmarks beside HAProxy and nginx. See docs/performance.md and docs/reliability.md."""
