# The default experiment: a small drafter for a small model, in under half an hour on two cores.
# config/README.md describes every key. To change some, put them in a file of your own:
#   snakemake --cores all --configfile mine.yaml
name: smollm2
seed: 0

target:
  model: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  sources: []
  self_prompts: 768
  # The target continues each of these as a user would: code, maths and chat in turn.
  openers:
    - "Write a Python function that"
    - "A store sells"
    - "Explain"
    - "Complete this Python function:\n\ndef"
    - "Tom has"
    - "What"
    - "Implement a function to"
    - "Sarah bought"
    - "Write a short"
    - "from typing import List\n\n\ndef"
    - "There are"
    - "How can I"
    - "Write a program that"
    - "A farmer has"
    - "Describe"
    - "def"
    - "If a"
    - ""
  replies: generate
  default_new_tokens: 128 # of a reply whose request sets no limit

drafter:
  architecture: dflash
  layers: 1 # on a CPU, this serves faster than two layers with blocks of 8
  block_size: 4

train:
  recipe: fast
  steps: 480
  validate_every: 120
  rows_per_step: 3
  row_tokens: 512
  row_slots: 384
  checkpoint_every: 100

topology:
  mode: auto
  targets: auto
  drafters: auto

evaluate:
  sources: [bundled]
  default_new_tokens: 96
  timed_prompts: 2

bench:
  engine: none # or llama.cpp or vllm, to measure the drafter on a real server
