rule validate:
    """Check packages, devices, memory and disk against the config."""
    output:
        marker=paths.marker("validate"),
    log:
        paths.log("validate"),
    threads: stages.cores
    resources:
        **stages.devices(every_node=True),
    shell:
        stages.command("validate")


rule warmup:
    """Compile every graph serially, and measure the rates."""
    input:
        upstream=stages.needs("warmup"),
    output:
        marker=paths.marker("warmup"),
    log:
        paths.log("warmup"),
    threads: stages.cores
    resources:
        **stages.devices(),
    shell:
        stages.command("warmup")
