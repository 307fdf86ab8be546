# For a project of your own: add --budget, or --model and --tokens. docs/training.md gives the reason for each line.
# The data is FineWeb-Edu (Penedo et al., 2024; ODC-By 1.0), unless --data names your own.
data: HuggingFaceFW/fineweb-edu:sample-100BT
shapes: modern
init: scaled
opt: muon
polar_express: true
rest_opt: rowadam
beta: 0.96
lead: 5
weight_decay: 0.05
no_decay: [embeddings, head, norms]
schedule: wsd
warmup: 2%
decay_steps: 50%
min_lr: 0
tokenizer: openai-community/gpt2
seq_len: 2048
pack: true
batch_size: auto
eval_rows: 128
