# Teaches a trained model to chat: `pretrain --config chat --fork-from RUN`, or `change OWNER --config chat`.
# The data is smol-smoltalk, the part of SmolTalk for small models (Allal et al., 2025; Apache-2.0).
data: HuggingFaceTB/smol-smoltalk
chat_template: chatml
pack: true
tokens: 200M
batch_size: auto
schedule: linear
warmup: 2%
min_lr: 0
eval_rows: 128
