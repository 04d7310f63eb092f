"""Finding all that a config names, and what `auto` means on this machine."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dflash.config import Config, DrafterConfig
from dflash.drafter.spec import DrafterSpec, default_taps
from dflash.errors import HubFailure, UserError
from dflash.formats.config import read_spec
from dflash.planning import released, servers
from dflash.planning.experiment import Experiment, InitDrafter, Point
from dflash.planning.hashes import HashCache
from dflash.planning.keys import cache_keys
from dflash.planning.paths import HASHES, RESULTS, Paths
from dflash.planning.records import newest_state
from dflash.sources import (
    NAMED_TEMPLATES,
    Source,
    adapter_files,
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


def plan_experiment(config: Config, point: Point | None = None) -> Experiment:
    gpus = machine.count_gpus() if config.topology.gpus == "auto" else config.topology.gpus
    dtype = machine.fastest_dtype(gpus > 0) if config.dtype == "auto" else config.dtype
    hashes, unresolved = HashCache(HASHES), dict[str, str]()

    @contextmanager
    def on_the_hub(section: str) -> Iterator[None]:
        try:
            yield
        except HubFailure as error:  # a dry run needs no network
            unresolved[section] = redact(str(error))

    revision, start, sources, evaluation_sources = config.target.revision, None, [], []
    adapter_revision = quantization = ""
    with on_the_hub("target"):
        revision = hashes.revision(config.target.model, revision)
        quantization = hashes.quantization(config.target.model, revision)
        if config.target.adapter:
            adapter_revision = hashes.adapter_revision(*split_revision(config.target.adapter))
    with on_the_hub("drafter"):
        if config.drafter.init:
            start = _find_init(config.drafter.init, RESULTS / config.name / "drafter", hashes)
            start.overrides = list(_overrides(config.drafter, start.spec))
            config = config.model_copy(
                update={"drafter": _as_settings(config.drafter.init, start.spec)}
            )
    with on_the_hub("data"):
        sources = find_sources("data.sources", config.data.sources, hashes.listing)
    with on_the_hub("evaluate"):
        evaluation_sources = find_sources(
            "evaluate.sources", config.evaluate.sources, hashes.listing
        )
        check_names(evaluation_sources, config.evaluate.held_out > 0)

    experiment = Experiment(
        config=config,
        gpus=gpus,
        dtype=dtype,
        revision=revision,
        adapter_revision=adapter_revision,
        quantization=quantization,
        start=start,
        sources=sources,
        evaluation_sources=evaluation_sources,
        unresolved=unresolved,
        point=point,
    )
    experiment = experiment.model_copy(update={"writer": servers.writer(experiment, hashes.pins)})
    experiment = released.with_its_first_rate(experiment, hashes)
    experiment = released.with_what_can_be_held_out(experiment, hashes)
    keys = cache_keys(experiment, hashes)
    inputs = {
        section: {str(path): hashes.content(path) for path in paths}
        for section, paths in _local_inputs(experiment).items()
    }
    hashes.save()
    begun = newest_state(Paths("", keys, False))
    design = begun.design if begun else experiment.design
    return experiment.model_copy(update={"keys": keys, "inputs": inputs, "design": design})


def check_inputs(experiment: Experiment, *sections: str) -> None:
    """A key must name what was really read, and a file may be edited while earlier stages run."""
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

    def of_sources(sources: list[Source]) -> list[Path]:
        return [path for source in sources if not source.hub for path in source.files()]

    target = experiment.config.target
    is_file = template_text(target.chat_template) != target.chat_template
    has_local_adapter = target.adapter and is_local(target.adapter)
    return {
        "adapter": adapter_files(target.adapter, "") if has_local_adapter else [],
        "data": of_sources(experiment.sources),
        "evaluate": of_sources(experiment.evaluation_sources),
        "target": of_model(target.model) + [user_path(target.chat_template)] * is_file,
        "drafter": of_model(experiment.start.model) if experiment.start else [],
    }


def _find_init(init: str, own_drafter: Path, hashes: HashCache) -> InitDrafter:
    if user_path(init).resolve() == own_drafter.resolve():
        raise UserError(f"This run would overwrite {init}, its drafter.init. Give it another name.")
    model, revision = split_revision(init)
    revision = hashes.revision(model, revision, "drafter.init")
    spec, _ = read_spec(config_file(model, revision, "drafter.init").parent)
    return InitDrafter(model=model, revision=revision, spec=spec)


def _as_settings(init: str, spec: DrafterSpec) -> DrafterConfig:
    """The shape of drafter.init replaces the config's."""
    usual = spec.target_layer_ids == default_taps(
        spec.num_target_layers
    )  # so that shards are shared
    return DrafterConfig.model_construct(
        init=init,
        architecture=spec.architecture,
        layers=spec.layers,
        block_size=spec.block_size,
        target_layers="auto" if usual else spec.target_layer_ids,
    )


def _overrides(settings: DrafterConfig, spec: DrafterSpec) -> Iterator[str]:
    """No error: config.yaml sets a shape, and lies under every overlay."""
    full = [layer for layer in range(spec.layers) if layer not in spec.sliding_layers]
    own = {
        "target_layers": spec.target_layer_ids,
        "sliding_window": spec.sliding_window or 0,
        "full_layers": full if spec.sliding_layers else [],
        "causal": spec.is_causal,
    }
    for key in sorted(settings.model_fields_set - {"init"}):
        given, used = getattr(settings, key), own[key] if key in own else getattr(spec, key)
        if given not in ("auto", used):
            yield f"{key}: {used}, which replaces drafter.{key}: {given}"
