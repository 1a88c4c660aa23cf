"""Recommenders: retrieval and a ranker, learned from an event log."""
