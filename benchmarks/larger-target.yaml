# The standard task for SmolLM2-1.7B, with more text. docs/performance.md has its figures.
target: {model: HuggingFaceTB/SmolLM2-1.7B-Instruct}
data:
  self_prompts: 20480
  openers:
    - "Write a Python function that"
    - bundled
    - ""
    - "Complete this Python function:\n\ndef"
    - bundled
    - ""
    - "Implement a function to"
    - bundled
capture: {fp8: true}
drafter: {architecture: dflash2, intermediate_size: 4096}
train: {row_tokens: 10240, epochs: 4}
evaluate: {max_prompts: 46, timed_prompts: 0} # as many of each test set
