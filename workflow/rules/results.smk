rule evaluate:
    """Measure acceptance and decoding speed, from the exported files."""
    input:
        upstream=stages.needs("evaluate", "validate", "export"),
        train=stages.output("train"),
    output:
        record=stages.output("evaluate"),
    log:
        stages.log("evaluate"),
    threads: stages.cores
    resources:
        **stages.devices(),
    shell:
        stages.command("evaluate")


rule report:
    """Write the page and the summary."""
    input:
        prepare=stages.stamp("prepare"),
        export=stages.output("export"),
        evaluate=stages.output("evaluate"),
    output:
        record=stages.output("report"),
        page=report(home / "report.html", category="Results"),
        summary=home / "summary.json",
    log:
        stages.log("report"),
    threads: stages.cores
    params:
        key=stages.key("report"),
    shell:
        stages.command("report")
