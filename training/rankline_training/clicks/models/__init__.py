"""One file for each click model, without its tables. The registry is in ../config.py."""
