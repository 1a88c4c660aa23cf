"""The served pipeline and the baselines, measured on held-out events."""
