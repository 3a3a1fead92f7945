"""Dialling, client TLS and HTTP, shared by the proxy, the checks and discovery."""
