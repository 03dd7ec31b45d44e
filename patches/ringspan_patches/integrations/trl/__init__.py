"""TRL's trainers. Most of what they need comes with Trainer.

patches       the list of what `enable` changes
trainers      what all of them share: counting rings and not ranks, and the refusals
fused_head    the tiled head, on each rank's tokens
generation    sampling on the ring, and keeping its ranks in step
vllm          colocated engines
groups        the completions of one prompt, in one micro-batch
distillation  the divergence, on a share of the tokens
"""
