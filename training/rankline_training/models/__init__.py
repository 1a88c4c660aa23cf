"""Single-device maths. A model imports only torch and the kernels."""
