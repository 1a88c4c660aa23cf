"""What training and the server both do to a model repository. It needs no torch."""
