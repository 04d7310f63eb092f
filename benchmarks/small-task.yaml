# A DFlash drafter for the default target, in minutes on one GPU. Several benchmarks build on it.
name: small-task
data: {self_prompts: 4096, default_new_tokens: 256}
drafter: {layers: 5, block_size: 16}
train:
  steps: 2500
  rows_per_step: 1
  row_tokens: 5120
  row_slots: 16384
  log_every: 25
  validate_every: 500
  checkpoint_every: 1000
evaluate: {max_prompts: 2000, default_new_tokens: 256, timed_prompts: 8}
bench: {engine: auto, prompts: 16} # vLLM, if it can be had here
