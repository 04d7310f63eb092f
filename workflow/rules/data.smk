rule prepare:
    """Read the data, apply the chat template, hold out a validation split."""
    input:
        upstream=stages.needs("prepare"),
    output:
        marker=paths.marker("prepare"),
        home_marker=paths.home_marker("prepare"),
        data=home / "data.json",
    log:
        paths.log("prepare"),
    threads: stages.cores
    shell:
        stages.command("prepare")


rule generate:
    """The target writes the replies, and prompts where asked."""
    input:
        upstream=stages.needs("generate"),
    output:
        marker=paths.marker("generate"),
    log:
        paths.log("generate"),
    threads: stages.cores
    resources:
        **stages.devices(every_node=True, wanted=not stages.experiment.config.server.url),
    shell:
        stages.command("generate")


rule capture:
    """Store the target's hidden states as Arrow shards."""
    input:
        upstream=stages.needs("capture"),
    output:
        marker=paths.marker("capture"),
    log:
        paths.log("capture"),
    threads: stages.cores
    resources:
        **stages.devices(every_node=True),
    shell:
        stages.command("capture")
