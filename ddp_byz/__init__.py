"""Training on PyTorch DDP while some workers lie."""

__version__ = "0.1.0"
