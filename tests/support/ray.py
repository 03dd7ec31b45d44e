"""A Ray cluster that talks to nothing outside this machine. It changes the environment, so give it its own process."""

import os
from pathlib import Path


def fit_on_two_workers(function, rows, folder):
    """`rows` has the size of each dataset, whose column "id" counts them."""
    # Without a cluster's config in the home folder, Ray asks the clouds' metadata servers where it runs.
    Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    only_loopback = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ.update(only_loopback, HOME=str(folder), RAY_USAGE_STATS_ENABLED="0")
    import ray
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    ray.init("local", num_cpus=4, include_dashboard=False, object_store_memory=10**8, _node_ip_address="127.0.0.1")
    TorchTrainer(
        function,
        datasets={name: ray.data.range(count, override_num_blocks=2) for name, count in rows.items()},
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(storage_path=str(folder)),
    ).fit()
    ray.shutdown()
