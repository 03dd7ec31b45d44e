"""Context parallelism in Lightning's Trainer and in Fabric: `strategy=RingStrategy(cp=4)`."""

from ringspan_patches.integrations.lightning.strategy import RingStrategy

__all__ = ["RingStrategy"]
