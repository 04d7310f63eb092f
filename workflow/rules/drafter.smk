rule train:
    """Train the drafter, from the last checkpoint if there is one."""
    input:
        upstream=stages.needs("train"),
    output:
        marker=paths.marker("train"),
    log:
        paths.log("train"),
    threads: stages.cores
    resources:
        **stages.devices(every_node=True),
    shell:
        stages.command("train")


rule export:
    """Write the drafter for vLLM, SGLang and llama.cpp."""
    input:
        train=paths.marker("train"),
        merged=stages.needs("export"),
    output:
        marker=paths.marker("export"),
        # A server may be reading these. Without `update`, Snakemake would first delete them.
        config=update(home / "drafter/config.json"),
        weights=update(home / "drafter/model.safetensors"),
        card=update(home / "drafter/README.md"),
    log:
        paths.log("export"),
    threads: stages.cores
    params:
        key=stages.key("export"),
    shell:
        stages.command("export")
