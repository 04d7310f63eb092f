rule validate:
    """Check packages, devices, memory and disk against the config."""
    output:
        record=stages.output("validate"),
    log:
        stages.log("validate"),
    threads: stages.cores
    resources:
        **stages.devices(),
    shell:
        stages.command("validate")


rule warmup:
    """Compile every graph serially, and measure the rates."""
    input:
        upstream=stages.needs("warmup", "validate"),
    output:
        record=stages.output("warmup"),
    log:
        stages.log("warmup"),
    threads: stages.cores
    resources:
        **stages.devices(),
    shell:
        stages.command("warmup")
