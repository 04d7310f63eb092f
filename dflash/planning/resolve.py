"""Finding all that a config names, and what `auto` means on this machine."""

from dflash.config import Config, DrafterConfig
from dflash.drafter.spec import usual_taps
from dflash.errors import HubFailure, UserError
from dflash.formats.config import read_spec
from dflash.planning.experiment import Experiment, Start
from dflash.planning.hashes import Memory
from dflash.planning.keys import cache_keys
from dflash.sources import check_names, config_file, find_sources, is_local
from dflash.system import machine
from dflash.system.files import user_path


def plan_experiment(config: Config) -> Experiment:
    gpus = len(machine.cards()) if config.topology.gpus == "auto" else config.topology.gpus
    fastest = machine.fastest_dtype(gpus > 0)
    experiment = Experiment.model_validate(
        {
            "config": config,
            "gpus": gpus,
            "dtype": fastest if config.dtype == "auto" else config.dtype,
            "revision": config.target.revision,
        }
    )
    memory = Memory(experiment.results / "cache" / "memory.json")
    finders = {
        "target": _find_target,
        "drafter": _find_start,
        "data": _find_sources,
        "evaluate": _find_evaluation_sources,
    }
    for section, find in finders.items():
        try:
            find(experiment, memory)
        except HubFailure as error:  # a dry run needs no network
            experiment.unresolved[section] = str(error)
    experiment.keys = cache_keys(experiment, memory)
    memory.save()
    return experiment


def _find_target(experiment: Experiment, memory: Memory) -> None:
    target = experiment.config.target
    experiment.revision = memory.revision(target.model, target.revision)


def _find_sources(experiment: Experiment, memory: Memory) -> None:
    experiment.sources = find_sources(
        "data.sources", experiment.config.data.sources, memory.listing
    )


def _find_evaluation_sources(experiment: Experiment, memory: Memory) -> None:
    listed = experiment.config.evaluate.sources
    experiment.evaluation_sources = find_sources("evaluate.sources", listed, memory.listing)
    check_names(experiment.evaluation_sources)


def _find_start(experiment: Experiment, memory: Memory) -> None:
    """Find the drafter of drafter.init, whose shape then replaces the config's."""
    if not (init := experiment.config.drafter.init):
        return
    if user_path(init).resolve() == experiment.drafter.resolve():
        raise UserError(f"This run would overwrite {init}, its drafter.init. Give it another name.")
    model, _, revision = (init, "", "") if is_local(init) else init.partition("@")
    revision = memory.revision(model, revision or "main", "drafter.init")
    spec, _ = read_spec(config_file(model, revision, "drafter.init").parent)
    experiment.start = Start(model=model, revision=revision, spec=spec)
    usual = spec.target_layer_ids == usual_taps(spec.num_target_layers)  # so that shards are shared
    drafter = DrafterConfig().model_copy(
        update={
            "init": init,
            "architecture": "dflash2" if spec.dflash2 else "dflash",
            "layers": spec.layers,
            "block_size": spec.block_size,
            "target_layers": "auto" if usual else spec.target_layer_ids,
        }
    )
    experiment.config = experiment.config.model_copy(update={"drafter": drafter})
