"""A click model's test, baseline and report."""
