rule evaluate:
    """Measure acceptance and decoding speed, from the exported files."""
    input:
        upstream=stages.needs("evaluate"),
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


rule bench:
    """Serve the target with and without the drafter in a real server, and measure both."""
    input:
        upstream=stages.needs("bench"),
        measured=stages.bench_inputs,
    output:
        marker=paths.marker("bench"),
    log:
        paths.log("bench"),
    threads: stages.cores
    resources:
        **stages.devices(wanted=not stages.experiment.config.bench.url),
    shell:
        stages.command("bench")


rule report:
    """Write the page and the summary."""
    input:
        prepare=paths.home_marker("prepare"),
        export=paths.marker("export"),
        config=home / "drafter/config.json",
        evaluate=paths.marker("evaluate"),
        bench=[paths.marker("bench")] if stages.experiment.config.bench.wanted else [],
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
