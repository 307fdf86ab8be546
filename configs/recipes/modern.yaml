# For a project of your own: add --model, --data and --tokens. docs/modern.md gives the reason for each line.
opt: muon
tokenizer: openai-community/gpt2
seq_len: 2048
pack: true
batch_size: auto
schedule: wsd
eval_rows: 128
eval_every: 1000
