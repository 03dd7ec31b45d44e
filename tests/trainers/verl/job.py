"""verl's own worker, built from verl's own Hydra config, on CPU ranks."""

import os
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
import verl
from hydra import compose, initialize_config_dir
from verl.utils import tensordict_utils
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.config import TrainingWorkerConfig
from verl.workers.engine import EngineRegistry
from verl.workers.engine.fsdp import transformer_impl
from verl.workers.engine_workers import TrainingWorker
from verl.workers.utils.losses import ppo_loss, value_loss

EngineRegistry.register("language_model", "fsdp2", "cpu")(transformer_impl.FSDPEngineWithLMHead)
EngineRegistry.register("value_model", "fsdp2", "cpu")(transformer_impl.FSDPEngineWithValueHead)
# Pinned memory needs a GPU.
transformer_impl.CPUOffloadPolicy = lambda pin_memory: torch.distributed.fsdp.CPUOffloadPolicy(pin_memory=False)

ENGINES = {"actor": "actor_rollout_ref.actor.fsdp_config", "ref": "actor_rollout_ref.ref.fsdp_config"}
ENGINES["critic"] = "critic.fsdp"


def make_worker(path, cp=None, *overrides, role="actor", tokens=None, rows=4):
    """Without `cp` it is verl's own engine. A micro-batch has `tokens` for each rank, or else `rows`."""
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # only read: the process group exists
    engine, is_critic = ENGINES[role], role == "critic"
    model, trained = ("critic.model", "critic") if is_critic else ("actor_rollout_ref.model", "actor_rollout_ref.actor")
    ring = f"++{engine}={{_target_:ringspan.verl.RingConfig,cp:{cp}}}"
    settings = [
        *([ring] if cp else [f"{trained}.strategy=fsdp2", f"{model}.use_fused_kernels=False"]),
        f"++{model}={{path:{path},load_tokenizer:false,override_config:{{attn_implementation:sdpa}}}}",
        f"++{engine}={{use_torch_compile:false,model_dtype:fp32,mixed_precision:{{param_dtype:fp32}}}}",
        f"++{trained}.optim={{optimizer:SGD,lr:0.05,weight_decay:0,clip_grad:1e9,total_training_steps:9}}",
        "++actor_rollout_ref.actor={use_dynamic_bsz:true,entropy_coeff:0.1,use_kl_loss:true,kl_loss_coef:0.1}",
        "critic.use_dynamic_bsz=true",
        *overrides,
    ]
    with initialize_config_dir(str(Path(verl.__file__).parent / "trainer/config"), version_base=None):
        config = compose("ppo_trainer", settings)
    own = omega_conf_to_dataclass(config.critic if is_critic else config.actor_rollout_ref.actor)
    engine = omega_conf_to_dataclass(config.actor_rollout_ref.ref.fsdp_config) if role == "ref" else own.engine
    if role == "ref":
        object.__setattr__(engine, "strategy", own.strategy)
    engine.use_dynamic_bsz = tokens is not None
    engine.max_token_len_per_gpu = engine.infer_max_token_len_per_gpu = tokens
    engine.micro_batch_size_per_gpu = engine.infer_micro_batch_size_per_gpu = rows
    worker = TrainingWorker(
        TrainingWorkerConfig(
            model_type="value_model" if is_critic else "language_model",
            model_config=own.model if is_critic else omega_conf_to_dataclass(config.actor_rollout_ref.model),
            engine_config=engine,
            optimizer_config=own.optim,
            checkpoint_config=own.checkpoint,
        )
    )
    worker.reset()
    worker.set_loss_fn(partial(value_loss if is_critic else ppo_loss, config=own))
    return worker


def save_model(path, **changes):
    sizes = {"vocab_size": 97, "hidden_size": 32, "intermediate_size": 56, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | changes)).save_pretrained(path)
    return str(path)


def rollouts(groups=4, responses=4, prompt=40, response=10, vocabulary=97):
    """Rows in an order that scatters each group over the ranks, as verl's balancing does."""
    torch.manual_seed(1)
    prompts = [torch.randint(vocabulary, (prompt + i,)) for i in range(groups)]
    rows = []
    for i in range(groups * responses):
        length = int(torch.randint(response // 2, response + 1, ()))
        ids = torch.cat([prompts[i % groups], answer := torch.randint(vocabulary, (length,))])
        row = {"prompts": prompts[i % groups], "responses": answer, "input_ids": ids}
        row |= {"position_ids": torch.arange(len(ids)), "response_mask": torch.ones(length, dtype=torch.long)}
        row |= {name: torch.randn(length) for name in ("advantages", "values", "returns")}
        row |= {name: torch.randn(length) / 4 - 5 for name in ("old_log_probs", "ref_log_prob")}
        rows.append(row | {"loss_mask": row["response_mask"]})
    return rows


def share_of(worker, count):
    """The rows that verl's controller would dispatch to this worker."""
    size, rank = worker.engine.get_data_parallel_size(), worker._query_dispatch_info("train").dp_rank
    return range(count)[rank * count // size :][: count // size]


def dispatch(worker, rows, temperature=0.7, **settings):
    mine = share_of(worker, len(rows))
    columns = {
        name: torch.nested.as_nested_tensor([rows[i][name] for i in mine], layout=torch.jagged) for name in rows[0]
    }
    columns["uid"] = [f"row {i}" for i in mine]
    settings = {"global_batch_size": len(rows), "calculate_entropy": True} | settings
    if isinstance(temperature, list):
        columns["temperature"] = torch.tensor([temperature[i] for i in mine])
    else:
        settings["temperature"] = temperature
    return tensordict_utils.get_tensordict(columns, settings)


def collect(value):
    """From the ranks that return one."""
    dist.all_gather_object(values := [None] * dist.get_world_size(), value)
    return [each for each in values if each is not None]
