# Snakemake's own lock outlives a killed run. The workflow takes one that does not.
nolock: true
rerun-incomplete: true
# Settings, data and code are in the outputs' names, so only a newer input is left to notice.
rerun-triggers: [mtime]
# The stages show their own progress.
quiet: [host, reason]
scheduler: greedy
