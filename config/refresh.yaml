# Recover a drafter after its target was fine-tuned. Lay this over the config that trained it, and
# then a file with a new name, the new target.model, and drafter.init. docs/upkeep.md has figures.
data: {share: 0.1}
train: {epochs: 3, lr_share: 0.5}
