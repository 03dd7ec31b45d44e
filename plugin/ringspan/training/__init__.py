"""What a training loop needs besides the model."""

from ringspan.training.clipping import clip_grad_norm

__all__ = ["clip_grad_norm"]
