"""A failover load balancer. It has no public Python API: see docs/development.md."""
