"""Values and helpers with no policy."""
