"""What a team would pick in place of the gateway, around the same ONNX files."""
