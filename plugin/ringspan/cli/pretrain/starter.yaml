# Settings of `ringspan pretrain`. Change any of them on the command line, as in: cp=4 lr=3e-4
# A relative path may start from this file's folder.

model: HuggingFaceTB/SmolLM2-135M  # a Hub name or a folder, with the config and the tokenizer
from_scratch: true                 # false starts from that model's weights
config: {}                         # changes to its config, such as {num_hidden_layers: 12}
rope_scaling: {}                   # to extend its context, such as {rope_type: yarn, factor: 4.0} or {rope_theta: 5e6}
router_loss: true                  # a mixture of experts trains with its auxiliary loss

data: corpus.jsonl                 # a file, folder, glob, URL or Hub name; or a mix: [{path: a, weight: 7}, {path: b, weight: 3}]
data_format: auto                  # what the files hold, if their names do not tell; see docs/data.md
text_field: text                   # it may also hold a chat's messages
control_tokens: false              # true: <|endoftext|> and the like in the text become control tokens
upsample: {}                       # with {8192: 3}, documents of at least 8,192 tokens come three times as often
packing: whole                     # cuts only documents longer than a row; "cut" cuts wherever a row ends
output: outputs/pretrained         # gets checkpoints/, logs/, tokens/ and model/; a folder that all machines share, or a URL

seq_len: 8192                      # tokens in a row
rows: 8                            # rows in a step, over all replicas
microbatches: 1                    # parts that a replica's rows are run in; at least pp

cp: 1                              # ranks that share a row
tp: 1                              # ranks that share a layer
pp: 1                              # pipeline stages; dp takes the remaining ranks
replicas: 1                        # copies of the weights (HSDP); must divide dp
bf16: true                         # compute in bf16, with fp32 weights and gradients; false is faster on most CPUs
recompute: true                    # gradient checkpointing
options: {}                        # ringspan's options, such as {timeout: 1200}

steps: 1000
lr: 6e-4                           # AdamW's, after a linear warm-up
warmup_steps: 100
final_lr_share: 0.1                # a cosine decays to this share of lr
weight_decay: 0.1                  # on matrices only
max_grad_norm: 1.0
seed: 0
override_optimizer: false          # true: a resume takes lr and weight_decay from here, not from the checkpoint

validation_tokens: 262144          # held out from the end of the data; at least one row
validation_data: []                # separate data, given like `data`; nothing is then held out
validate_every: 100
evaluate_only: false               # true: only validate the newest checkpoint, or else the model's own weights

save_every: 100
keep: 2                            # checkpoints
save_in_background: true           # a step waits only for the copy to host memory
export_dtype: source               # of model/: that of the model's own config, float32, bfloat16 or float16
trackers: [tensorboard]            # tensorboard needs the extra "examples", and wandb the extra "wandb"
project: null                      # in Weights & Biases

stages: []                         # a curriculum, such as [{seq_len: 8192}, {seq_len: 32768, cp: 4, steps: 200}]
