"""dflash-workflow init: a working folder, from the installed package."""

from pathlib import Path
from shlex import quote

from dflash.errors import UserError

STARTER = Path(__file__).parent.parent / "starter"  # in a clone, links to its own folders
COPIED = ("config/*", "docs/*", "workflow/profiles/*/*")
SNAKEFILE = """\
# The rules come from the installed dflash-workflow, so an upgrade needs no change here.
from importlib.resources import files

workflow.include(str(files("dflash") / "starter/workflow/Snakefile"), overwrite_default_target=True)
"""


def init(folder: Path) -> None:
    """A file that is there already is the user's, and stays."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Name a folder, new or not.")
    found = (path for pattern in COPIED for path in sorted(STARTER.glob(pattern)) if path.is_file())
    files = {path.relative_to(STARTER): path.read_bytes() for path in found}
    files[Path("workflow/Snakefile")] = SNAKEFILE.encode()
    files[Path(".gitignore")] = b"/.snakemake/\n/results/\n"
    for name, content in files.items():
        if not (path := folder / name).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        elif path.read_bytes() != content:
            print(f"Kept your {path}. For this release's, remove it and run init again.")
    print(
        f"{folder} is ready. For a trial of a few minutes:\n\n    cd {quote(str(folder))}\n"
        "    snakemake --cores all --configfile config/smoke.yaml\n\n"
        "config/README.md describes the settings, and docs/ is the manual."
    )
