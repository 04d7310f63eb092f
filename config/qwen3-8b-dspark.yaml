# qwen3-8b.yaml with a DSpark drafter of three layers. It served fastest under load with random
# weights and set acceptance: see docs/performance.md.
# Add your own prompts under data.sources, and lower self_prompts to match.
# Serve it as its model card says: the flags are not DFlash's, and SGLang must be 0.5.19 or later.
name: qwen3-8b-dspark
target: {model: Qwen/Qwen3-8B, thinking: false}
data:
  self_prompts: 400000
  self_prompt_tokens: 256
  default_new_tokens: 2048
  validation_fraction: 0.001
drafter: {architecture: dspark, layers: 3, block_size: 16}
train:
  recipe: faster
  steps: 5700 # a little cheaper than 4,000 with five layers
  rows_per_step: 24 # divides evenly among 2, 3, 4 or 6 drafters
  row_tokens: 12288
  row_slots: 32768
  validate_every: 250
  validation_rows: 3
  checkpoint_every: 250
topology: {mode: streaming, gpus: 8, targets: 5, drafters: 3, spool_dir: /dev/shm, spool_gib: 16}
evaluate: {held_out: 256, default_new_tokens: 1024, timed_prompts: 8}
bench: {engine: auto} # vLLM, if it can be had here
