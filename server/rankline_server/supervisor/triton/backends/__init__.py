"""The `onnxruntime` and `pytorch` backends, which the pip build of Triton lacks.

They refuse what the native backends refuse, so a repository that loads here suits the stock
container too.
"""
