"""Runs NVIDIA's Triton from its pip wheel, and keeps releases loaded in any Triton."""

# PyTorch takes it once in a process. Before 25.11, the native backend aborts at a second load.
FATAL_PARAMETER = "INTER_OP_THREAD_COUNT"
ENTRY_BACKEND = "rankline"
"""In the Triton that we start, it runs an entry model on the installed code."""
KEY_VARIABLE, SOCKET_VARIABLE = "RANKLINE_TRITON_KEY", "RANKLINE_TRITON_SOCKET"
DEVICE_VARIABLE = "RANKLINE_BACKEND_DEVICE"
"""Tells our backends where to compute."""
