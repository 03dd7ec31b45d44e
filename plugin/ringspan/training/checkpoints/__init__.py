"""Sharded checkpoints. Start at `store`."""

from ringspan.training.checkpoints.store import Checkpoints, newest_record, set_aside_damaged

__all__ = ["Checkpoints", "newest_record", "set_aside_damaged"]
