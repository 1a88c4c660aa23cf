"""Runs NVIDIA's Triton Inference Server from its pip wheel, and calls any Triton over gRPC."""
