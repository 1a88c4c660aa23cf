"""The Triton kernels, each registered as a `torch.ops.rankline` operator on import. Private."""
