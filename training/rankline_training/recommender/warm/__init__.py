"""Warm starts: a recommender that continues from an earlier run."""
