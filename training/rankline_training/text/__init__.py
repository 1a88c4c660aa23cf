"""Pretrained Hugging Face models: finding, loading and encoding with them."""
