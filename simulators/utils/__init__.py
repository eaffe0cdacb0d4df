"""What PyTorch keeps in `torch.utils`."""

from simulators.utils import checkpoint, data

__all__ = ["checkpoint", "data"]
