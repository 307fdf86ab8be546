# Default learning rates of the optimizers that the paper does not have. docs/training.md says where they come from.
muon:
  llama-9m: 0.008
  llama-20m: 0.006
  llama-60m: 0.004
  llama-130m: 0.003
  llama-350m: 0.002
  llama-1b: 0.001
  llama-3b: 0.0007
  llama-7b: 0.0005
