"""Training on several processes, by way of torchrun and torch.distributed."""
