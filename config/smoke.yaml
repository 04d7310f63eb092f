# Every stage on the real default target, in a few minutes on two cores. The drafter is useless.
name: smoke
dtype: float32
data: {self_prompts: 24, self_prompt_tokens: 16, max_new_tokens: 24, max_length: 256}
drafter: {layers: 1, block_size: 8}
train:
  steps: 8
  row_tokens: 256
  row_slots: 128
  log_every: 1
  validate_every: 4
  checkpoint_every: 4
evaluate: {max_prompts: 2, max_new_tokens: 16, timed_prompts: 1}
