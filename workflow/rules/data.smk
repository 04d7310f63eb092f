rule prepare:
    """Read the data, apply the chat template, hold out a validation split."""
    input:
        upstream=stages.needs("prepare", "validate"),
    output:
        record=stages.output("prepare"),
        stamp=stages.stamp("prepare"),
        data=home / "data.json",
    log:
        stages.log("prepare"),
    threads: stages.cores
    shell:
        stages.command("prepare")


rule generate:
    """The target writes the replies, and prompts where asked."""
    input:
        upstream=stages.needs("generate", *stages.experiment.before_generation),
    output:
        record=stages.output("generate"),
    log:
        stages.log("generate"),
    threads: stages.cores
    resources:
        **stages.devices(every_node=True, wanted=not stages.experiment.config.server.url),
    shell:
        stages.command("generate")


rule capture:
    """Store the target's hidden states as Arrow shards."""
    input:
        upstream=stages.needs("capture", "validate", "warmup", "generate"),
    output:
        record=stages.output("capture"),
    log:
        stages.log("capture"),
    threads: stages.cores
    resources:
        **stages.devices(every_node=True),
    shell:
        stages.command("capture")
