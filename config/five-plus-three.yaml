# Streaming from five target ranks to three drafter ranks, small enough for any machine.
# With fewer than eight GPUs the ranks share them; with none they run on the CPU.
name: five-plus-three
data: {self_prompts: 48, self_prompt_tokens: 24, max_new_tokens: 48, max_length: 256}
drafter: {layers: 2, block_size: 8}
train:
  steps: 20
  rows_per_step: 6
  row_tokens: 256
  row_slots: 128
  log_every: 1
  validate_every: 10
  checkpoint_every: 10
topology: {mode: streaming, targets: 5, drafters: 3, spool_gib: 0.0625}
evaluate: {max_prompts: 4, max_new_tokens: 32, timed_prompts: 1}
