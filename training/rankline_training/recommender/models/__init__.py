"""Single-device maths. Beyond torch and the kernels, only llm-id imports anything: its backbone."""
