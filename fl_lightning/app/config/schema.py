"""The config's sections. Nothing here imports torch, except the look-up of a callback."""

import difflib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypeVar

from fl_lightning.app.config.imports import import_class, instantiate
from fl_lightning.datamodules.options import DataOptions
from fl_lightning.engine.options import FederationOptions, LocalWork
from fl_lightning.errors import SettingError, UnknownKeyError, UserError, unknown
from fl_lightning.settings import Settings, declared, default_of, describe, setting

S = TypeVar("S", bound=Settings)


@dataclass(kw_only=True, eq=False)
class Pluggable(Settings):
    class_path: str | None = setting(None, "Your own class, as module.Class or file.py:Class; overrides name")
    init_args: dict[str, Any] = setting({}, "Arguments for class_path")


@dataclass(kw_only=True, eq=False)
class RunSection(Settings):
    seed: int = setting(0, "Seeds the model, the partition and every random draw", at_least=0)
    secure_noise: bool = setting(
        True,
        "Keep the defences' noise, draws, masks and keys secret; "
        "false: an experiment that repeats, and is not for release",
    )
    output_dir: str | None = setting(None, "A new folder for the results; null: runs/<config name>-<time>")
    record: str | None = setting(None, "A new folder to record every client's update in, for examine")


@dataclass(kw_only=True, eq=False)
class DataSection(Pluggable, DataOptions):
    name: str = setting(
        "digits",
        "digits, mnist, fashion_mnist, cifar10, cifar100, medical_mnist, a 2-D MedMNIST name, npz, folder or table",
    )


@dataclass(kw_only=True, eq=False)
class LoraSection(Settings):
    rank: int = setting(8, "Of each adapter", at_least=1, at_most=4096)
    alpha: float | None = setting(None, "An adapter's output is multiplied by alpha / rank; null: the rank", above=0)
    targets: list[str] | None = setting(None, "The linear layers that get one; null: those that PEFT usually takes")


@dataclass(kw_only=True, eq=False)
class ModelSection(Pluggable):
    name: str = setting(
        "cnn",
        "lenet5, vgg, resnet18, cnn, mlp, linear, scattering, timm/NAME or hf/NAME, where NAME may be a folder; "
        "for masks, unet or pixelwise; for text, hf/NAME",
    )
    norm: Literal["batch", "group", "frozen", "none"] | None = setting(
        None, "Normalization layers; frozen keeps a pretrained backbone's statistics; null: the model's usual"
    )
    local: list[str] | None = setting(None, "Patterns of the parameters and buffers that never leave a site")
    frozen: bool = setting(True, "Train only a linear head on a pretrained backbone")
    input_size: int | None = setting(
        None, "The size that a backbone sees; null: as it was trained, or 32 for scattering", at_least=8
    )
    grid: int = setting(4, "The side that scattering pools each channel to; more suits more records", at_least=1)
    project: int | None = setting(
        None, "Centre frozen features and keep so many directions of the public split; 0: centre only", at_least=0
    )
    feature_cache: str = setting("~/.cache/fl-lightning/features", "Where a frozen backbone's features are kept")
    lora: dict[str, Any] | None = setting(
        None,
        "Train, send and store only LoRA adapters and the head, as in {rank: 8}; alpha scales them by alpha / rank, "
        "and targets lists their layers in place of PEFT's choice",
    )
    dropout: float | None = setting(None, "Of a text model that is trained; null: as published", at_least=0, below=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lora is not None:
            self.lora = values_of(build_section(LoraSection, self.lora, "model.lora"))


@dataclass(kw_only=True, eq=False)
class ClientSection(LocalWork):
    optimizer: Literal["sgd", "adam", "adamw"] = setting("sgd", "A new one in each round")
    lr: float | None = setting(None, "Learning rate; null: 0.1 for sgd, else 0.001", at_least=0)
    momentum: float = setting(0.0, "Momentum of sgd", at_least=0, below=1)
    weight_decay: float = setting(0.0, "Weight decay", at_least=0)


@dataclass(kw_only=True, eq=False)
class FabricSection(Settings):
    accelerator: Literal["auto", "cpu", "cuda", "gpu", "mps"] = setting("auto", "auto takes CUDA where there is one")
    devices: int | Literal["auto"] = setting(1, "Processes on a node; auto: one a GPU, or one a core", at_least=1)
    num_nodes: int = setting(1, "Nodes, started by torchrun or SLURM", at_least=1)
    precision: Literal["32-true", "64-true", "bf16-mixed", "16-mixed"] = setting("32-true", "Of local training")
    threads: int | None = setting(None, "Threads for each process; null: share out the cores", at_least=1)


@dataclass(kw_only=True, eq=False)
class WandbSection(Settings):
    mode: Literal["auto", "online", "offline", "disabled"] = setting("auto", "auto is online when logged in")
    project: str = setting("fl-lightning", "The W&B project")
    entity: str | None = setting(None, "The W&B team or user")
    name: str | None = setting(None, "The run's name; null: its folder's")
    group: str | None = setting(None, "The W&B group")
    upload_private_images: bool = setting(False, "Let your own images and texts, original or rebuilt, go to W&B")
    upload_private_metrics: bool | None = setting(
        None, "Let figures of your own training data go to W&B without noise; null: only where no epsilon is stated"
    )


@dataclass(kw_only=True, eq=False)
class ReportSection(Settings):
    images: bool | None = setting(
        None, "Show clients' examples and their reconstructions on the pages; null: only those of public data sets"
    )


@dataclass(kw_only=True, eq=False)
class AuditSection(Settings):
    setups: dict[str, Any] = setting({}, "More rows of an audit: a name for each mapping of callbacks")
    defaults: bool = setting(True, "Also audit the shipped defences")
    columns: list[str] | None = setting(
        None, "Of the shipped attacks' results, only these, by name; []: none; null: all"
    )
    peers: bool = setting(True, "Also attack as another site")
    trials: int = setting(
        3, "Trials that tune each default DP row on validation data; 0: none", at_least=0, at_most=1000
    )
    seeds: int = setting(1, "Runs of each set-up, with seeds that count up from seed", at_least=1, at_most=100)


@dataclass(kw_only=True, eq=False)
class ExamineSection(Settings):
    client: str | None = setting(None, "Examine only this recorded client; the training set is then that client's")
    sites: dict[str, str] = setting({}, "For each recorded client, its site's name or number in the data")
    mean: list[float] | None = setting(None, "What training took from pixels in [0, 1], by channel; null: fitted")
    std: list[float] | None = setting(None, "What it then divided them by; null: fitted", above=0)
    trust_data: bool = setting(False, "Take the data for what was trained on, also where no update confirms that")
    input_shape: list[int] | None = setting(None, "Of one example, where there is no data; null: guessed", at_least=1)

    def __post_init__(self) -> None:
        self.mean, self.std = ([value] if isinstance(value, float) else value for value in (self.mean, self.std))
        super().__post_init__()


SECTIONS: dict[str, type[Settings]] = {
    "data": DataSection,
    "model": ModelSection,
    "federation": FederationOptions,
    "client": ClientSection,
    "fabric": FabricSection,
    "wandb": WandbSection,
    "report": ReportSection,
    "audit": AuditSection,
    "examine": ExamineSection,
}


@dataclass(kw_only=True, eq=False)
class Config(RunSection):
    """A checked config."""

    data: DataSection
    model: ModelSection
    federation: FederationOptions
    client: ClientSection
    fabric: FabricSection
    wandb: WandbSection
    callbacks: dict[str, dict[str, Any]]
    report: ReportSection = field(default_factory=ReportSection)
    audit: AuditSection = field(default_factory=AuditSection)
    examine: ExamineSection = field(default_factory=ExamineSection)

    @classmethod
    def from_dict(cls, raw: Mapping[str, Any]) -> Self:
        own = [option.name for option in declared(RunSection)]
        _check_keys(raw, [*own, *SECTIONS, "callbacks"], "")
        sections: dict[str, Any] = {name: build_section(kind, raw.get(name), name) for name, kind in SECTIONS.items()}
        callbacks = callback_sections(raw.get("callbacks"), "callbacks")
        return cls(**{name: raw[name] for name in own if name in raw}, **sections, callbacks=callbacks)

    def as_dict(self) -> dict[str, Any]:
        sections = {name: values_of(getattr(self, name)) for name in SECTIONS}
        callbacks = {key: dict(section) for key, section in self.callbacks.items()}
        return {**values_of(self), **sections, "callbacks": callbacks}

    def as_stored(self) -> dict[str, Any]:
        """For the folder that it describes, which may move."""
        return self.as_dict() | {"output_dir": None}

    def build_callbacks(self) -> list[Any]:
        from fl_lightning.engine.api.callback import FederatedCallback

        built = []
        for key, section in self.callbacks.items():
            if "class_path" in section:
                kind = import_class(section["class_path"], FederatedCallback, f"callbacks.{key}")
                built.append(instantiate(kind, section["init_args"], f"callbacks.{key}"))
                built[-1].key = key
            else:
                built.append(shipped_callbacks()[key](**section))
        if self.record is not None:
            from fl_lightning.recording.callback import RecordUpdates

            defences = [callback.key for callback in built if not callback.contract.attack]
            built.append(RecordUpdates(folder=self.record, defences=defences))
        return built


def values_of(section: Settings, kind: type | None = None) -> dict[str, Any]:
    """A section's settings, or only those that `kind` declares."""
    return {option.name: getattr(section, option.name) for option in declared(kind or type(section))}


def shipped_callbacks() -> dict[str, Any]:
    from fl_lightning import callbacks

    exported = [getattr(callbacks, name) for name in vars(callbacks)["__all__"]]
    return {kind.key: kind for kind in exported if hasattr(kind, "key")}


def keys(*, with_callbacks: bool) -> Iterator[tuple[str, Any, str]]:
    """Every key's dotted name, default and help."""
    kinds: dict[str, type] = {"": RunSection} | {f"{name}.": kind for name, kind in SECTIONS.items()}
    if with_callbacks:
        kinds |= {f"callbacks.{key}.": kind for key, kind in sorted(shipped_callbacks().items())}
    for prefix, kind in kinds.items():
        for option in sorted(declared(kind), key=lambda option: option.name != "name"):
            yield prefix + option.name, default_of(option), describe(kind, option)


def callback_sections(raw: Any, path: str) -> dict[str, dict[str, Any]]:
    """The callbacks that a mapping switches on, each with all its settings."""
    sections = {}
    for key, given in _mapping(raw, path).items():
        if given is not None and given is not False:
            sections[key] = _callback_section(key, {} if given is True else _mapping(given, f"{path}.{key}"), path)
        elif key not in shipped_callbacks() and difflib.get_close_matches(key, shipped_callbacks(), cutoff=0.85):
            raise unknown("callback", key, shipped_callbacks())
    return sections


def _callback_section(key: str, given: Mapping[str, Any], path: str) -> dict[str, Any]:
    if given.get("class_path") is not None:
        return values_of(build_section(Pluggable, given, f"{path}.{key}"))
    if key not in shipped_callbacks():
        raise UnknownKeyError(f"{unknown('callback', key, shipped_callbacks())} (your own callback needs a class_path)")
    return values_of(build_section(shipped_callbacks()[key], given, f"{path}.{key}"))


def build_section(kind: type[S], given: Any, path: str) -> S:
    given = _mapping(given, path)
    _check_keys(given, [option.name for option in declared(kind)], f"{path}.")
    try:
        return kind(**given)
    except SettingError as error:
        raise UserError(f"{path}.{error}") from None


def _mapping(given: Any, path: str) -> Mapping[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise UserError(f"{path} must be a mapping of keys to values, got {given!r}")
    return given or {}


def _check_keys(given: Mapping[str, Any], valid: list[str], prefix: str) -> None:
    for name in given:
        if name not in valid:
            homes = [key for key, _, _ in keys(with_callbacks=False) if key.endswith(f".{name}")]
            error = unknown("key", name, valid, prefix)
            raise UnknownKeyError(f"unknown key '{prefix}{name}'; did you mean '{homes[0]}'?" if homes else str(error))
