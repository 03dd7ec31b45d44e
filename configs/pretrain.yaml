# Settings of `ringspan pretrain`. Change any of them on the command line, as in: cp=4 lr=3e-4
# A relative path may start from this file's folder.

model: HuggingFaceTB/SmolLM2-135M  # a Hub name or a folder, with the config and the tokenizer
from_scratch: true                 # false starts from that model's weights
config: {}                         # changes to its config, such as {num_hidden_layers: 12}
rope_scaling: {}                   # to extend its context, such as {rope_type: yarn, factor: 4.0} or {rope_theta: 5e6}
router_loss: true                  # a mixture of experts trains with its auxiliary loss

data: corpus.jsonl                 # a file, folder, glob, URL or Hub name; or a mix: [{path: a, weight: 7}, {path: b, weight: 3}]
data_format: auto                  # the files' format, if their names do not tell; see docs/data.md
text_field: text                   # the field with the text, or with a chat's messages
control_tokens: false              # true: <|endoftext|> and the like in the text become control tokens
upsample: {}                       # with {8192: 3}, documents of at least 8,192 tokens come three times as often
packing: whole                     # "whole" cuts only documents longer than seq_len; "cut" cuts wherever a sequence ends
output: outputs/pretrained         # gets checkpoints/, logs/, tokens/ and model/; a folder that all machines share, or a URL

seq_len: 8192                      # the sequence length
rows: 8                            # the global batch size, in sequences
microbatches: 1                    # micro-batches in a step (gradient accumulation); at least pp

cp: 1                              # the context-parallel size
tp: 1                              # the tensor-parallel size
pp: 1                              # pipeline stages; data parallelism (dp) takes the remaining ranks
replicas: 1                        # copies of the weights (HSDP); must divide dp
bf16: true                         # compute in bf16, with fp32 weights and gradients; false is faster on most CPUs
recompute: true                    # activation checkpointing
options: {}                        # ringspan's options, such as {timeout: 1200}

steps: 1000                        # optimizer steps
lr: 6e-4                           # AdamW's peak learning rate
warmup_steps: 100                  # steps of linear warm-up
final_lr_share: 0.1                # the cosine schedule ends at this fraction of lr
weight_decay: 0.1                  # applies to matrices only
max_grad_norm: 1.0                 # gradients are clipped to this norm
seed: 0                            # for the initial weights and the order of the data
override_optimizer: false          # true: a resume takes lr and weight_decay from here, not from the checkpoint

validation_tokens: 262144          # held out from the end of the data; at least seq_len
validation_data: []                # separate data, given like `data`; nothing is then held out
validate_every: 100                # steps between validations
evaluate_only: false               # true: only validate the newest checkpoint, or else the model's own weights

save_every: 100                    # steps between checkpoints
keep: 2                            # how many checkpoints to keep
save_in_background: true           # a step waits only for the copy to host memory
export_dtype: source               # the exported model's dtype: source (as in its config), float32, bfloat16 or float16
trackers: [tensorboard]            # tensorboard needs the extra "examples", and wandb the extra "wandb"
project: null                      # the Weights & Biases project

stages: []                         # a curriculum, such as [{seq_len: 8192}, {seq_len: 32768, cp: 4, steps: 200}]
