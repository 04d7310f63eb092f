# The default target, trained properly, in minutes on one GPU.
# Add prompts from your own domain under data.sources: they raise acceptance there.
name: smollm2-gpu
data: {self_prompts: 12288, default_new_tokens: 256, default_temperature: 0.7}
drafter: {architecture: dflash2, layers: 5, block_size: 16}
train:
  steps: 1250
  rows_per_step: 1
  row_tokens: 10240
  row_slots: 16384
  log_every: 25
  validate_every: 250
  checkpoint_every: 500
evaluate: {max_prompts: 2000, default_new_tokens: 256, timed_prompts: 8}
bench: {engine: auto, prompts: 16} # vLLM, if it can be had here
