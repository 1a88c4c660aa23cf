"""gRPC calls to Triton, for the gateway and the load tester."""
