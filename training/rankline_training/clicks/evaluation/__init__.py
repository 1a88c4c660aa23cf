"""A click model's metrics, baseline and report."""
