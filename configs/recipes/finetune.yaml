# The defaults of `--fork-from` for a model that eftdist did not train. docs/branches.md gives the reason for each line.
opt: adamw
clip: 1
schedule: linear
warmup: 5%
min_lr: 0
seq_len: 2048
batch_size: auto
epochs: 2
tokens: 200M
eval_rows: 32
