"""verl's FSDP engine on the ring. Importing this module imports verl.

'++actor_rollout_ref.actor.fsdp_config={_target_:ringspan.verl.RingConfig,cp:4}'
"""

from ringspan_patches.integrations.verl.engine import RingConfig

__all__ = ["RingConfig"]
