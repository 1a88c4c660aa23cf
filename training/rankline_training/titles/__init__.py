"""HLLM-Creator, which writes an item's title for a user."""
