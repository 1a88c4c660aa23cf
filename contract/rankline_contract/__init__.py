"""What training and serving share.

Export copies this package into the `recommend` model, so it uses only NumPy and the standard
library, and imports its own modules relatively.
"""
