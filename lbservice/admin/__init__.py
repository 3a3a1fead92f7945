"""The admin site: API, pages, access and metrics."""
