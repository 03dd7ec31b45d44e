from gated_average.modeling import AverageBlock, AverageForCausalLM, AverageMixer, AverageModel
from ringspan.families import Family, Recurrent, by_heads

FAMILY = Family(
    model_types=["gated_average"],
    classes=[AverageForCausalLM, AverageModel, AverageBlock],
    layers={
        AverageMixer: Recurrent(
            kernels={"moving_average": by_heads(streams=["x", "gate"], weights=["decay"])},
            supports=["shared prefixes", "padding"],
        )
    },
)
