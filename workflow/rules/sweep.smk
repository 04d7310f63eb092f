rule sweep:
    """Run an experiment for each combination of the values under `sweep`."""
    output:
        marker=paths.marker("sweep"),
    log:
        paths.log("sweep"),
    threads: stages.cores
    resources:
        **stages.devices(every_node=True),
    shell:
        stages.command("sweep")
