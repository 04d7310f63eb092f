"""Finding all that a config names, and what `auto` means on this machine."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib import metadata
from pathlib import Path

from dflash.catalog.engines import VLLM
from dflash.catalog.stages import stages_with
from dflash.config import Config, DrafterConfig, EngineConfig
from dflash.drafter.spec import DrafterSpec, default_taps
from dflash.errors import HubFailure, UserError
from dflash.formats.config import read_spec
from dflash.planning import migrate, servers
from dflash.planning.defaults import kept_defaults, with_defaults
from dflash.planning.experiment import Experiment, InitDrafter, Point
from dflash.planning.hashes import HashCache, code_hash, short_hash
from dflash.planning.keys import InputHashes, Tools, cache_keys, costly_keys
from dflash.planning.paths import HASHES, RESULTS, Paths
from dflash.planning.seals import cutoff, sealed
from dflash.sources import (
    NAMED_TEMPLATES,
    Source,
    adapter_files,
    adapter_problem,
    check_names,
    config_file,
    find_sources,
    is_local,
    loaded_files,
    split_revision,
    template_text,
)
from dflash.system import machine
from dflash.system.files import user_path
from dflash.system.secrets import redact


def plan_experiment(
    config: Config, point: Point | None = None, like: Experiment | None = None
) -> Experiment:
    """Plan an experiment, on the sealed data of one `like` it if they name the same."""
    defaults = kept_defaults(point.sweep if point else config.name)
    config = with_defaults(config, defaults)
    gpus = machine.count_gpus() if config.topology.gpus == "auto" else config.topology.gpus
    dtype = machine.fastest_dtype(gpus > 0) if config.dtype == "auto" else config.dtype
    hashes, unresolved = HashCache(HASHES), dict[str, str]()
    migrate.recover_pins(hashes)
    listing = partial(migrate.listing, hashes)

    @contextmanager
    def on_the_hub(section: str) -> Iterator[None]:
        try:
            yield
        except HubFailure as error:  # a dry run needs no network
            unresolved[section] = redact(str(error))

    revision, start, sources, evaluation_sources = config.target.revision, None, [], []
    adapter_revision = quantization = ""
    with on_the_hub("target"):
        revision = migrate.revision(hashes, config.target.model, revision)
        quantization = hashes.quantization(config.target.model, revision)
        if config.target.adapter:
            adapter_revision = hashes.adapter_revision(*split_revision(config.target.adapter))
    with on_the_hub("drafter"):
        if config.drafter.init:
            start = _find_init(config.drafter.init, RESULTS / config.name / "drafter", hashes)
            start = _with_window(start, config.drafter)
            start.overrides = list(_overrides(config.drafter, start.spec))
            config = config.model_copy(
                update={"drafter": _as_settings(config.drafter.init, start.spec)}
            )
    if (
        problem := config.length_problem
    ):  # the window may not be the one that the config was read with
        raise UserError(f"The config is not valid: {problem}.")
    with on_the_hub("data"):
        if like and like.sources and like.config.data.sources == config.data.sources:
            sources = like.sources
        else:
            sources = sealed(find_sources("data.sources", config.data.sources, listing), hashes)
    is_alike = like and like.config.data.since == config.data.since
    with on_the_hub("evaluate"):
        evaluation_sources = find_sources("evaluate.sources", config.evaluate.sources, listing)
        check_names(evaluation_sources, config.evaluate.held_out > 0)
        evaluation_sources = sealed(evaluation_sources, hashes)

    experiment = Experiment(
        config=config,
        gpus=gpus,
        dtype=dtype,
        revision=revision,
        adapter_revision=adapter_revision,
        quantization=quantization,
        start=start,
        sources=sources,
        since=like.since if like and is_alike else cutoff(config.data.since),
        evaluation_sources=evaluation_sources,
        unresolved=unresolved,
        point=point,
        defaults=defaults,
    )
    if not config.data.sources:
        experiment = experiment.changed(evaluate={"held_out": 0})
    named = _input_hashes(experiment, hashes)
    resolved = {
        "writer": servers.writer(experiment, hashes.pins),
        "reading": 2 * bool(named.named_templates),  # the shorter keys have no place for those
        "inputs": {
            section: {str(path): hashes.content(path) for path in paths}
            for section, paths in _local_inputs(experiment).items()
        },
    }
    experiment = experiment.model_copy(update=resolved)
    experiment = migrate.with_stored_work(experiment, config, named, hashes)
    whole = experiment.model_copy(update={"whole_states": True})
    stored = Paths(config.name, costly_keys(whole, named), whole.streams)
    if stored.marker("capture").exists() or (stored.folder("capture") / "plan.json").exists():
        experiment = whole
    hashes.save()
    return experiment.model_copy(update={"keys": cache_keys(experiment, named, _tools(gpus))})


def _input_hashes(experiment: Experiment, hashes: HashCache) -> InputHashes:
    config, model = experiment.config, experiment.config.target.model

    def program(engine: EngineConfig) -> list[str]:
        """Hashes of the files that an engine's settings name, so that an upgrade is tried again."""
        names = [
            engine.model,
            *(shutil.which(user_path(word)) or "" for word in engine.command[:1]),
        ]
        return [hashes.content(path) for path in map(user_path, names) if path.is_file()]

    def identity(source: Source) -> str:
        return source.seal.digest if source.seal else short_hash(source.commit, source.paths)

    used = {VLLM, config.bench.launcher}
    return InputHashes(
        sources=list(map(identity, experiment.sources)),
        evaluation_sources={one.name: identity(one) for one in experiment.evaluation_sources},
        template=template_text(config.target.chat_template),
        named_templates=hashes.named_templates(model),
        programs={name: program(config.engines.named(name)) for name in used},
        documents=config.data.documents and hashes.content(user_path(config.data.documents)),
        holds_adapter=bool(is_local(model) and adapter_problem(user_path(model))),
    )


def _tools(gpus: int) -> Tools:
    libraries = {}
    for name in ("torch", "triton", "transformers"):
        with suppress(metadata.PackageNotFoundError):
            libraries[name] = metadata.version(name)
    packages = (path for folder in sys.path for path in Path(folder).glob("*.dist-info"))
    return Tools(
        code={stage: code_hash(f"dflash.{stage}") for stage in stages_with("costly", False)},
        libraries=libraries,
        device=machine.device_name(gpus) if gpus else "CPU",
        installed=sorted(path.name for path in packages),
    )


def check_inputs(experiment: Experiment, *sections: str) -> None:
    """Refuse to go on if an input file of these sections has changed since planning.

    A key must name what was really read, and a file may be edited while earlier stages run.
    """
    hashes = HashCache(HASHES)
    for section in sections:
        for name, planned in experiment.inputs.get(section, {}).items():
            if not Path(name).is_file() or hashes.content(Path(name)) != planned:
                raise UserError(
                    f"{name} has changed since this run was planned. Run the same command again "
                    "to use it as it is now, or first put it back to go on as before."
                )


def _local_inputs(experiment: Experiment) -> dict[str, list[Path]]:
    def of_model(model: str) -> list[Path]:
        folder = user_path(model)
        return [*loaded_files(folder), *folder.glob(NAMED_TEMPLATES)] if is_local(model) else []

    target = experiment.config.target
    is_file = template_text(target.chat_template) != target.chat_template
    has_local_adapter = target.adapter and is_local(target.adapter)
    return {
        "adapter": adapter_files(target.adapter, "") if has_local_adapter else [],
        "target": of_model(target.model) + [user_path(target.chat_template)] * is_file,
        "drafter": of_model(experiment.start.model) if experiment.start else [],
    }


def _find_init(init: str, own_drafter: Path, hashes: HashCache) -> InitDrafter:
    if user_path(init).resolve() == own_drafter.resolve():
        raise UserError(f"This run would overwrite {init}, its drafter.init. Give it another name.")
    model, revision = split_revision(init)
    revision = migrate.revision(hashes, model, revision, "drafter.init")
    spec, _ = read_spec(config_file(model, revision, "drafter.init").parent)
    return InitDrafter(model=model, revision=revision, spec=spec)


def _with_window(start: InitDrafter, settings: DrafterConfig) -> InitDrafter:
    """The drafter of drafter.init, with the window that the config names if it has none."""
    window, spec = settings.sliding_window, start.spec
    if spec.sliding_window or window == "auto" or not window:
        return start
    sliding = [layer for layer in range(spec.layers) if layer not in settings.full_layers]
    spec = replace(spec, sliding_window=window, sliding_layers=sliding)
    return start.model_copy(update={"spec": spec, "is_given_a_window": True})


def _as_settings(init: str, spec: DrafterSpec) -> DrafterConfig:
    """The drafter settings with the shape of drafter.init, which replace the config's."""
    usual = spec.target_layer_ids == default_taps(spec.num_target_layers)  # to share shards
    return DrafterConfig.model_construct(
        init=init,
        architecture=spec.architecture,
        layers=spec.layers,
        block_size=spec.block_size,
        target_layers="auto" if usual else spec.target_layer_ids,
        sliding_window=spec.sliding_window or 0,
        full_layers=spec.full_layers,
    )


def _overrides(settings: DrafterConfig, spec: DrafterSpec) -> Iterator[str]:
    """Describe each drafter setting that the shape of drafter.init overrides.

    That is no error: config.yaml sets a shape, and lies under every overlay.
    """
    own = {
        "target_layers": spec.target_layer_ids,
        "sliding_window": spec.sliding_window or 0,
        "full_layers": spec.full_layers,
        "causal": spec.is_causal,
    }
    for key in sorted(settings.model_fields_set - {"init"}):
        given, used = getattr(settings, key), own[key] if key in own else getattr(spec, key)
        if given not in ("auto", used):
            yield f"{key}: {used}, which replaces drafter.{key}: {given}"
