rule train:
    """Train the drafter, from the last checkpoint if there is one."""
    input:
        upstream=stages.needs("train", *stages.before_training),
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
    output:
        marker=paths.marker("export"),
        config=home / "drafter/config.json",
        weights=home / "drafter/model.safetensors",
        card=home / "drafter/README.md",
    log:
        paths.log("export"),
    threads: stages.cores
    params:
        key=stages.key("export"),
    shell:
        stages.command("export")
