"""Histories, candidates, features, and the pipeline that joins them."""
