# Add to compose.yaml for NVIDIA GPUs, and export with --device gpu.
services:
  triton:
    deploy: &gpus
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  rankline:
    image: rankline-training-cuda
    build:
      args: {TORCH_INDEX: ""}
    deploy: *gpus
