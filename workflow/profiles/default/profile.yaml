# Snakemake's own lock outlives a killed run. The workflow takes one that does not.
nolock: true
rerun-incomplete: true
# Settings, data and code are in the outputs' names, and inputs come and go with need.
rerun-triggers: [mtime, params]
# The stages show their own progress.
quiet: [host, reason]
scheduler: greedy

# Snakemake reads the configs before the Snakefile, and meets a missing one with a traceback.
__use_yte__: true
__definitions__:
  - |
    import contextlib, sys
    with contextlib.suppress(ImportError):  # the Snakefile explains that one
        from dflash.workflow import check_configfiles
        check_configfiles(sys.argv[1:])
