"""The code's layers, and the manual's links."""

import ast
import re

from folders import ROOT

# Each imports only those before it. The stages and the command come last, and nothing imports them.
LAYERS = [
    "errors",
    "catalog",
    "config",
    "system",
    "sources",
    "data",
    "tokens",
    "kernels",
    "target",
    "drafter",
    "formats",
    "planning",
    "runtime",
    "engines",
    "corpus",
    "measure",
    "training",
    "checks",
    "reporting",
    "stage",
    "repair",
    "workflow",
    "follow",
    "commands",
]


def test_imports_run_one_way():
    for path in ROOT.glob("dflash/**/*.py"):
        own = path.relative_to(ROOT).parts[1].removesuffix(".py")
        allowed = LAYERS[: LAYERS.index(own) + 1] if own in LAYERS else LAYERS
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "dflash":
                assert node.module.split(".")[1] in allowed, f"{path} imports {node.module}"


def test_the_manuals_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), ROOT / "config/README.md"]:
        for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / (link or page.name)
            assert linked.exists(), f"{page}: {link}"
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", linked.read_text().lower())
                assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
