"""The workers, the rollout of releases, and our own Triton."""
