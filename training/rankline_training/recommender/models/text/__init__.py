"""The items' texts for `hllm`, and language models as backbones."""
