"""Hugging Face models for `hllm` and `llm-id`. transformers is imported only when one is used."""
