"""Each operation, with its PyTorch twin."""
