"""Reads config files and command-line overrides into one mapping."""

import ast
import io
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fl_lightning.errors import UserError, unknown

log = logging.getLogger(__name__)

MAX_BYTES = 2**20
NULLS = ("None", "null", "~")
TEXT_KEYS = re.compile(
    r"output_dir|record|data\.(root|cache|positive|encoding|decimal|columns\.\w+)|model\.feature_cache"
    r"|wandb\.(project|entity|name|group)|examine\.client|.*_path|(?!data\.class_weights|callbacks\.\w+$).*_weights"
)
"""Values that are taken as typed: a folder may be called 2024_01 or 1e5."""
CALLBACK_SECTIONS = re.compile(r"callbacks\.|audit\.setups\.([^.]+\.)?")
REFERENCE = re.compile(r"\$\{([\w.]+)\}")
SURPRISING_NUMBER = re.compile(r"[-+]?(0[0-7_]+|[1-9][\d_]*(:[0-5]?\d)+)")


def shipped_configs() -> dict[str, Path]:
    root = Path(str(resources.files("fl_lightning.configs")))
    return {path.relative_to(root).with_suffix("").as_posix(): path for path in sorted(root.rglob("*.yaml"))}


def find_config(name: str) -> Path:
    """A file, or else a shipped config by its name."""
    if Path(name).expanduser().is_file():
        return Path(name).expanduser()
    shipped, short = shipped_configs(), name.removeprefix("configs/").removesuffix(".yaml")
    # A missing `quickstart.yaml` is the user's own file, and must not turn into ours.
    if short in shipped and (short == name or name.startswith("configs/")):
        return shipped[short]
    raise UserError(f"the config file {name} does not exist, and it is an {unknown('shipped config', name, shipped)}")


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path} is larger than {MAX_BYTES // 2**20} MiB, too large for a config")
        content = path.read_bytes()
        _check_plain(content, path)
        config: Any = OmegaConf.to_container(OmegaConf.load(io.BytesIO(content)))
        _mind_spelling(yaml.compose(content, yaml.SafeLoader), config, path)
        return config
    except yaml.reader.ReaderError as error:
        raise UserError(
            f"cannot read {path}: at byte {error.position} it is not UTF-8 text; save it as UTF-8"
        ) from error
    except (OSError, RecursionError, yaml.YAMLError, OmegaConfBaseException) as error:
        cause = " ".join(str(error).replace('in "<byte string>", ', "at ").replace('in "<file>", ', "at ").split())
        raise UserError(f"cannot read {path}: {cause}") from error


def _check_plain(content: bytes, path: Path) -> None:
    events = list(yaml.parse(content, yaml.SafeLoader))
    for event in events:
        if isinstance(event, yaml.ScalarEvent) and not event.style and SURPRISING_NUMBER.fullmatch(event.value):
            raise UserError(
                f"{path}: YAML reads {event.value} as {yaml.safe_load(event.value)}; quote it or write it plainly"
            )
    top = events[2] if len(events) > 2 else None
    if isinstance(top, yaml.SequenceStartEvent) or (isinstance(top, yaml.ScalarEvent) and top.value):
        raise UserError(f"{path} must hold `key: value` lines; is a space missing after a colon?")


def _mind_spelling(node: yaml.Node | None, values: Any, path: Path, prefix: str = "") -> None:
    """Takes a text key's number as it was typed, and gives notice of a callback that a bare line leaves off."""
    if not isinstance(node, yaml.MappingNode) or not isinstance(values, dict):
        return
    for name_node, value_node in node.value:
        name, typed = name_node.value, value_node.value
        if TEXT_KEYS.fullmatch(f"{prefix}{name}") and isinstance(values.get(name), int | float):
            values[name] = typed
        elif CALLBACK_SECTIONS.fullmatch(prefix) and typed == "" and values.get(name) is None:
            log.warning("%s: `%s:` has no value, so it is off. Write `%s: {}` to switch it on.", path, name, name)
        _mind_spelling(value_node, values.get(name), path, f"{prefix}{name}.")


def parse_override(text: str) -> dict[str, Any]:
    """`a.b=1` or `--a.b=1` as a nested mapping. Values mean what they mean in Python, or else in YAML."""
    key, equals, value = text.removeprefix("--").partition("=")
    if not equals or not all(key.split(".")):
        raise UserError(f"cannot read the argument '{text}'; an override looks like federation.rounds=5")
    parsed = None if value in NULLS else value if TEXT_KEYS.fullmatch(key) else _parse_value(key, value)
    return nested(key, parsed)


def nested(key: str, value: Any) -> dict[str, Any]:
    for part in reversed(key.split(".")):
        value = {part: value}
    return value


def _parse_value(key: str, text: str) -> Any:
    if not text.strip():
        raise UserError(f"{key}= has no value; write {key}=null to clear it")
    if text.isdecimal():
        return int(text)
    try:
        value = ast.literal_eval(text)
        if not isinstance(value, set | bytes | complex):
            return list(value) if isinstance(value, tuple) else value
    except (ValueError, SyntaxError, TypeError):
        pass
    try:
        return OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))["value"]  # type: ignore[index,call-overload]
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"cannot read the value of {key}: {text}") from error


def merged(layers: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Later layers win, leaf by leaf. `${a.b}` stands for another key's value, and `None` for null."""
    try:
        config: Any = OmegaConf.to_container(OmegaConf.merge({}, *layers))
    except (OmegaConfBaseException, TypeError, ValueError) as error:
        raise UserError(f"cannot merge the config: {' '.join(str(error).split())}") from error
    return _resolved(config, dict(leaves(config)))


def leaves(node: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in node.items():
        if isinstance(value, Mapping) and value:
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _resolved(node: Any, values: Mapping[str, Any]) -> Any:
    if isinstance(node, dict):
        return {str(name): _resolved(value, values) for name, value in node.items()}
    if isinstance(node, list):
        return [_resolved(item, values) for item in node]
    if not isinstance(node, str) or "${" not in node:
        return None if node == "None" else node
    # OmegaConf's resolvers would let a shared config copy the environment, keys included, into W&B.
    reference = REFERENCE.fullmatch(node)
    if not reference or reference[1] not in values or "${" in str(values[reference[1]]):
        raise UserError(
            f"cannot resolve '{node}': only a whole value can refer to another key that is set, as ${{seed}}"
        )
    return values[reference[1]]


def load_layers(configs: Sequence[str], overrides: Sequence[str]) -> list[dict[str, Any]]:
    return [*(read_yaml(find_config(name)) for name in configs), *map(parse_override, overrides)]


def to_yaml(config: Mapping[str, Any]) -> str:
    return OmegaConf.to_yaml(OmegaConf.create(dict(config)))
