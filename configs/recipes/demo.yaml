# A tiny Llama on Python's own documentation: two CPU ranks, one bit on the wire, and nothing to download.
model: {hidden_size: 128, intermediate_size: 352, num_attention_heads: 4, num_hidden_layers: 2}
opt: eftom
lr: 0.004
data: builtin
tokenizer: bytes
seq_len: 64
pack: true
steps: 600
eval_at: [100, 300]
eval_rows: 128
nproc: 2
exchange: onebit
