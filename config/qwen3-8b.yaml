# A production drafter for Qwen3-8B on eight GPUs: five run the target, three train the drafter.
# Add your own prompts under data.sources, and lower self_prompts to match.
# More GPU-hours buy a better drafter: see `dflash-workflow estimate --budget`.
name: qwen3-8b
target: {model: Qwen/Qwen3-8B, thinking: false}
data:
  self_prompts: 250000
  self_prompt_tokens: 256
  default_new_tokens: 2048
  default_temperature: 0.7 # for a target that states none
  validation_fraction: 0.001
drafter: {architecture: dflash2, layers: 5, block_size: 16}
train:
  steps: 3000
  rows_per_step: 12 # divides evenly among 2, 3, 4 or 6 drafters
  row_tokens: 20480
  row_slots: 32768
  validate_every: 250
  validation_rows: 3
  checkpoint_every: 500
topology: {mode: streaming, gpus: 8, targets: 5, drafters: 3, spool_dir: /dev/shm, spool_gib: 16}
evaluate: {held_out: 256, default_new_tokens: 1024, timed_prompts: 8}
bench: {engine: auto} # vLLM, if it can be had here
