"""Orders for every node, which travel through a Kubernetes ConfigMap."""
