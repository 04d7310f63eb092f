"""Checks of the installed packages, by their metadata alone: torch may be what is broken."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from importlib.metadata import Distribution, distributions
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

SUPPORTED = {"torch": ">=2.11,<2.15", "transformers": ">=5.17,<5.28"}
# Only later stages import these. A clone that was updated and not installed again may lack one.
IMPORTED_LATER = (
    "accelerate",
    "gguf",
    "jinja2",
    "matplotlib",
    "pandas",
    "platformdirs",
    "seaborn",
    "tensorboard",
)
SERVING = ("sglang", "sgl-kernel", "vllm", "flashinfer")
LIBRARIES = {"nvidia-cudnn": "cuDNN", "nvidia-cusparselt": "cuSPARSELt", "nvidia-nccl": "NCCL"}
LOADED = (*LIBRARIES, "nvidia-cublas", "nvidia-cuda-runtime", "nvidia-nvshmem")  # unlike tools
REINSTALL = "then install dflash-workflow again (in a clone: `rm -r .venv && make install`)"

Installed = dict[str, Distribution]


def installed(folders: list[str] | None = None) -> Installed:
    found: Installed = {}
    for package in distributions(path=folders) if folders else distributions():
        found.setdefault(canonicalize_name(package.metadata.get("Name") or ""), package)  # type: ignore[attr-defined]
    return found


def problems(packages: Installed) -> Iterator[str]:
    for check in (_versions, _other_dflash, _serving, _mixed_cuda, _missing_libraries):
        yield from check(packages)


def missing_problems() -> Iterator[str]:
    if missing := [name for name in IMPORTED_LATER if not find_spec(name)]:
        yield (
            f"Later stages need what is not installed. Run `pip install {' '.join(missing)}` "
            "(in a clone: `make install`)."
        )


def tracker_problems(tracker: str) -> Iterator[str]:
    if tracker != "none" and not find_spec(tracker):
        yield f"train.tracker is {tracker}, which is not installed. Run `pip install {tracker}`."


def adapter_problems(adapter: str) -> Iterator[str]:
    if adapter and not find_spec("peft"):
        yield "target.adapter needs peft, which is not installed. Run `pip install peft`."


def _versions(packages: Installed) -> Iterator[str]:
    for name, wanted in SUPPORTED.items():
        command = f"Run `pip install '{name}{wanted}'`."
        if name not in packages:
            yield f"{name} is not installed. {command}"
        elif not SpecifierSet(wanted).contains(packages[name].version, prereleases=True):
            yield f"{name} {packages[name].version} is not supported. {command}"


def _other_dflash(packages: Installed) -> Iterator[str]:
    if "dflash" in packages:
        yield (
            "The DFlash authors' package, dflash, has our import name, and overwrites our files. "
            f"Run `pip uninstall -y dflash`, and {REINSTALL}."
        )


def _serving(packages: Installed) -> Iterator[str]:
    torch = packages.get("torch")
    for name in (name for name in packages if name.startswith(SERVING)):
        for need in _needs(packages[name]):
            if torch and need.name == "torch" and not need.specifier.contains(torch.version, True):
                yield (
                    f"{name} wants torch{need.specifier}, and {torch.version} is installed. Give "
                    f"servers an environment of their own: run `pip uninstall -y {name}`."
                )


def _mixed_cuda(packages: Installed) -> Iterator[str]:
    """Report wheels of different CUDA major versions, with the commands that mend that.

    The two builds of a library can write the same files, so removing one breaks the other.
    """
    builds: dict[str, dict[int, str]] = defaultdict(dict)
    for name, package in packages.items():
        if major := _cuda_major(name, package.version):
            builds[re.sub(r"-cu\d+$", "", name)][major] = name
    majors = {major for library in LOADED for major in builds[library]}
    if len(majors) < 2:
        return
    needed = (_cuda_major(need.name, "") for need in _torch_needs(packages))
    ours = next(filter(None, needed), max(majors))
    strays = sorted(n for by_major in builds.values() for m, n in by_major.items() if m != ours)
    twins = [
        by_major[ours] for by_major in builds.values() if len(by_major) > 1 and ours in by_major
    ]
    again = _reinstall(f"{name}=={packages[name].version}" for name in sorted(twins))
    yield (
        f"CUDA {' and '.join(map(str, sorted(majors)))} wheels are mixed. To keep CUDA {ours}, run "
        f"`pip uninstall -y {' '.join(strays)}`{f', and then {again}' if twins else ''}."
    )


def _missing_libraries(packages: Installed) -> Iterator[str]:
    for need in _torch_needs(packages):
        library = LIBRARIES.get(re.sub(r"-cu\d+$", "", need.name))
        package = packages.get(canonicalize_name(need.name))
        if library and not (package and _has_its_libraries(package)):
            command = _reinstall([f"{need.name}{need.specifier}"])
            yield f"torch needs {library}, whose files are missing. Run {command}."


def _has_its_libraries(package: Distribution) -> bool:
    names = [line.split(",")[0] for line in (package.read_text("RECORD") or "").splitlines()]
    return all(Path(str(package.locate_file(name))).exists() for name in names if ".so" in name)


def _cuda_major(name: str, version: str) -> int | None:
    if match := re.fullmatch(r"nvidia-.*-cu(\d\d)", name):
        return int(match[1])
    # From CUDA 13 on, the toolkit's own wheels have no suffix.
    unsuffixed = name in ("nvidia-cuda-runtime", "nvidia-cublas") and re.match(r"1\d\.", version)
    return int(version[:2]) if unsuffixed else None


def _reinstall(requirements: Iterable[str]) -> str:
    return f"`pip install --force-reinstall --no-deps {' '.join(map(repr, requirements))}`"


def _torch_needs(packages: Installed) -> list[Requirement]:
    return list(_needs(packages["torch"])) if "torch" in packages else []


def _needs(package: Distribution) -> Iterator[Requirement]:
    for line in package.requires or []:
        try:
            need = Requirement(line)
        except InvalidRequirement:
            continue
        if not need.marker or need.marker.evaluate({"extra": ""}):
            yield need
