"""Calls any Triton server over gRPC."""
