"""The base of all typed settings, and recipes in YAML."""
