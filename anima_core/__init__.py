"""Cache, train and sample Anima models in plain PyTorch."""

__version__ = "0.1.0"
