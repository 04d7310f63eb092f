rule train:
    """Train the drafter, from the last checkpoint if there is one."""
    input:
        upstream=stages.needs("train", *stages.experiment.before_training),
    output:
        record=stages.output("train"),
    log:
        stages.log("train"),
    threads: stages.cores
    resources:
        **stages.devices(every_node=True),
    shell:
        stages.command("train")


rule export:
    """Write the drafter for vLLM, SGLang and llama.cpp."""
    input:
        train=stages.output("train"),
    output:
        record=stages.output("export"),
        config=home / "drafter/config.json",
        weights=home / "drafter/model.safetensors",
        card=home / "drafter/README.md",
    log:
        stages.log("export"),
    threads: stages.cores
    params:
        key=stages.key("export"),
    shell:
        stages.command("export")
