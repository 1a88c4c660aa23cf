"""One file for each model, with its settings and hooks. The registries are in ../config.py."""
