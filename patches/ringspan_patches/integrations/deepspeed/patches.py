"""What `enable` changes in DeepSpeed. It patches classes, so it does not matter how `initialize` was imported."""

from ringspan_patches.integrations.deepspeed import engine
from ringspan_patches.integrations.patching import Patch

PATCHES = [
    Patch(
        "deepspeed:DeepSpeedEngine.__init__",
        engine.start_if_asked,
        "Reads the size, starts the ring and puts the model on it.",
        parameters=("model", "mpu", "config", "mesh_device"),
        reads_the_flag=True,
    ),
    Patch(
        "deepspeed:DeepSpeedConfig._configure_train_batch_size",
        engine.count_real_samples,
        "train_batch_size counts a ring's batch once, in `zero.Init` too.",
    ),
    Patch(
        "deepspeed:DeepSpeedEngine.set_train_batch_size",
        engine.resize_by_replica,
        "It divides the new size by the number of replicas.",
    ),
    Patch(
        "deepspeed:DeepSpeedEngine.set_train_micro_batch_size",
        engine.resize_by_replica,
        "It multiplies the new size by the number of replicas.",
    ),
    Patch(
        "deepspeed:DeepSpeedEngine.deepspeed_io",
        engine.load_by_replica,
        "Samples are shared out among rings, not ranks.",
    ),
    Patch(
        "deepspeed:runtime.dataloader.DeepSpeedDataLoader.__iter__",
        engine.share_batches,
        "The ranks of a ring need the same batch, however random the loader is.",
    ),
]
