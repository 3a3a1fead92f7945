"""Typed settings, from the file, the flags and a kubeconfig."""
