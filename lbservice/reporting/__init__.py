"""What happened and why, as snapshots, log lines and series."""
