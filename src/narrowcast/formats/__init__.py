"""The formats in plain PyTorch: the specification that every kernel is held to."""
