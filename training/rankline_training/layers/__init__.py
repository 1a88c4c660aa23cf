"""Layers that recommenders and click models share."""
