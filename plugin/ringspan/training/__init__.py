"""What a training loop needs besides the model.

corpora -> tokens -> packing    a user's files, their tokens on disk, and batches of packed sequences
checkpoints, preemption         saving and resuming on any mesh, and stopping on a signal
clipping, divergence            the gradient's norm, and the test for NaN and infinity
monitoring                      throughput, MFU and trackers
settings, launcher              a YAML file of settings, and ending with the launcher
pretraining                     a complete run, built from all of these
"""

from typing import TYPE_CHECKING

from ringspan.lazy import lazy_exports

if TYPE_CHECKING:
    from ringspan.costs.flops import flops_per_token as flops_per_token
    from ringspan.training import checkpoints as checkpoints
    from ringspan.training.checkpoints.folder import CheckpointError as CheckpointError
    from ringspan.training.checkpoints.store import Checkpoints as Checkpoints
    from ringspan.training.clipping import clip_grad_norm as clip_grad_norm
    from ringspan.training.corpora.texts import PackedRows as PackedRows
    from ringspan.training.corpora.tokenizing import tokenize as tokenize
    from ringspan.training.divergence import require_finite as require_finite
    from ringspan.training.monitoring.meter import Meter as Meter
    from ringspan.training.monitoring.progress import Progress as Progress
    from ringspan.training.monitoring.progress import world_mean as world_mean
    from ringspan.training.preemption import Preemption as Preemption
    from ringspan.training.pretraining.curriculum import Curriculum as Curriculum
    from ringspan.training.pretraining.loop import pretrain as pretrain
    from ringspan.training.pretraining.settings import PretrainSettings as PretrainSettings
    from ringspan.training.pretraining.stage import Stage as Stage
    from ringspan.training.settings import read_settings as read_settings
    from ringspan.training.tokens.documents import Documents as Documents
    from ringspan.training.tokens.stream import PackedStream as PackedStream
    from ringspan_patches.integrations.trainer.divergence import StopOnDivergence as StopOnDivergence
else:
    __getattr__, __dir__, __all__ = lazy_exports(
        __name__,
        {
            "CheckpointError": "ringspan.training.checkpoints.folder",
            "Checkpoints": "ringspan.training.checkpoints.store",
            "Curriculum": "ringspan.training.pretraining.curriculum",
            "Documents": "ringspan.training.tokens.documents",
            "Meter": "ringspan.training.monitoring.meter",
            "PackedRows": "ringspan.training.corpora.texts",
            "PackedStream": "ringspan.training.tokens.stream",
            "Preemption": "ringspan.training.preemption",
            "PretrainSettings": "ringspan.training.pretraining.settings",
            "Progress": "ringspan.training.monitoring.progress",
            "Stage": "ringspan.training.pretraining.stage",
            "StopOnDivergence": "ringspan_patches.integrations.trainer.divergence",
            "clip_grad_norm": "ringspan.training.clipping",
            "flops_per_token": "ringspan.costs.flops",
            "pretrain": "ringspan.training.pretraining.loop",
            "read_settings": "ringspan.training.settings",
            "require_finite": "ringspan.training.divergence",
            "tokenize": "ringspan.training.corpora.tokenizing",
            "world_mean": "ringspan.training.monitoring.progress",
        },
        submodules=["checkpoints"],
    )
