"""The manifest, `live.json`, and opening a release."""
