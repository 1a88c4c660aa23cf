"""Runs NVIDIA's Triton Inference Server from its pip wheel, and calls any Triton over gRPC."""

CONFIG_FILE = "config.pbtxt"
KEY_VARIABLE, SOCKET_VARIABLE = "RANKLINE_TRITON_KEY", "RANKLINE_TRITON_SOCKET"
