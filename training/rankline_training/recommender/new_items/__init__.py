"""Embeddings for items that a trained model has not met."""
