# Extends a model's context from 8K to 128K tokens in three stages, in one launch on 8 GPUs:
#
#   ringspan pretrain configs/pretrain_curriculum.yaml
#
# configs/pretrain.yaml explains each setting, and docs/pretraining.md the stages.

model: HuggingFaceTB/SmolLM2-135M
from_scratch: false
output: outputs/extended
packing: whole
save_in_background: true
export_dtype: source
validation_data: held-out-books.jsonl  # long documents, so that the loss by position reaches the end of a row

# The first stage starts from these.
data:
  - {path: web.jsonl, weight: 7}       # shares of the tokens
  - {path: books.jsonl, weight: 3}
lr: 5e-5
warmup_steps: 20
weight_decay: 0

# A stage has the weights, the optimizer's moments and the settings of the one before it, and lists only what changes.
# Each has its own warm-up and decay. To change one from the command line, write for instance: stages.3.cp=4
stages:
  - seq_len: 16384
    rope_scaling: {rope_type: yarn, factor: 2.0}
    rows: 64
    microbatches: 8
    steps: 400

  - seq_len: 65536                     # the same mix, so it reads on from where the first stage stops
    rope_scaling: {rope_type: yarn, factor: 8.0}  # a factor counts from the model's original 8K
    cp: 4
    rows: 16
    steps: 200

  - seq_len: 131072
    rope_scaling: {rope_type: yarn, factor: 16.0}
    cp: 8
    rows: 8
    steps: 100
    lr: 2e-5
    data:                              # another mix, which starts from the beginning in a new order
      - {path: web.jsonl, weight: 3}
      - {path: books.jsonl, weight: 7, upsample: {65536: 4}}
