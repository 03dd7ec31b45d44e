# Settings of examples/pretrain.py. Change any of them on the command line, as in: cp=4 lr=3e-4

model: HuggingFaceTB/SmolLM2-135M  # a Hub name or a folder, with the config and the tokenizer
from_scratch: true                 # false starts from that model's weights
config: {}                         # changes to its config, such as {num_hidden_layers: 12}
rope_scaling: {}                   # to extend its context, such as {rope_type: yarn, factor: 4.0}

data: corpus.jsonl                 # JSON Lines with a document on each line, a text file, or a tokenized folder
text_field: text
output: outputs/pretrained         # gets checkpoints/, logs/, tokens/ and model/; all machines must share it

seq_len: 8192                      # tokens in a row
rows: 8                            # rows in a step, over all replicas
microbatches: 1                    # parts that a replica's rows are run in; at least pp

cp: 1                              # ranks that share a row
tp: 1                              # ranks that share a layer
pp: 1                              # stages; dp takes the remaining ranks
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

validation_tokens: 262144          # held out from the end of the data; at least one row
validate_every: 100
save_every: 100
keep: 2                            # checkpoints
