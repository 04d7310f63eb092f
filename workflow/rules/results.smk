rule evaluate:
    """Measure acceptance and decoding speed, from the exported files."""
    input:
        upstream=stages.needs("evaluate", "validate", "export"),
        train=paths.marker("train"),
    output:
        marker=paths.marker("evaluate"),
    log:
        paths.log("evaluate"),
    threads: stages.cores
    resources:
        **stages.devices(),
    shell:
        stages.command("evaluate")


rule report:
    """Write the page and the summary."""
    input:
        prepare=paths.home_marker("prepare"),
        export=paths.marker("export"),
        evaluate=paths.marker("evaluate"),
    output:
        marker=paths.marker("report"),
        page=report(home / "report.html", category="Results"),
        summary=home / "summary.json",
    log:
        paths.log("report"),
    threads: stages.cores
    params:
        key=stages.key("report"),
    shell:
        stages.command("report")
