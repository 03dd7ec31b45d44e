"""`ringspan check`: it runs ringspan on this machine's GPUs, and reports what is right and how fast it is.

A *check* is a function that every rank runs, and that yields results. A *part* is a list of checks.

    command, parts, report      what to run, and what came of it
    job, results                what a check is given, and what it gives back
    launch, rank                starting ranks, and outliving their crashes and hangs
    attention                   the ring against dense float64 attention
    models, resume              a small Llama against the untouched one, which is in `reference`
    trainer, zero               the same under Trainer and DeepSpeed
    recurrent                   the same for layers with the kernels of fla, mamba_ssm and causal_conv1d
    speed, rates, step          time and memory, taken with `clock`, beside those of `torch_ring`
"""
