# Snakemake's own lock outlives a killed run. The workflow takes one that does not.
nolock: true
rerun-incomplete: true
# Settings, data and code are in the outputs' names, and inputs come and go with need.
rerun-triggers: [mtime, params]
# The stages show their own progress.
quiet: [host, reason]
scheduler: greedy
