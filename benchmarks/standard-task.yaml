# The standard task, on which recipes.py compares the recipes. It adds the sources.
name: standard-task
data:
  self_prompts: 8192 # half of them code, and half left to the target; 4,096 more are GSM8K's
  openers:
    - "Write a Python function that"
    - ""
    - "Complete this Python function:\n\ndef"
    - ""
    - "Implement a function to"
    - ""
    - "Write a program that"
    - ""
  max_new_tokens: 256
  max_length: 512
drafter: {layers: 5, block_size: 16, mask_token_id: 16, sliding_window: 0}
train:
  rows_per_step: 1
  row_tokens: 5120
  row_slots: 16384
  log_every: 50
  validate_every: 100000
  validation_rows: 12
  checkpoint_every: 100000
evaluate: {max_prompts: 200, max_new_tokens: 256}
