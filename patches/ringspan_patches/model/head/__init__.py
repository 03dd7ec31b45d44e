"""What follows the decoder: the logits and the loss."""
