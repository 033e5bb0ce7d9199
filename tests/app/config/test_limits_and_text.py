import json
import random
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from fl_lightning.app.config.files import load_layers, merged, read_yaml, shipped_configs, to_yaml
from fl_lightning.errors import UserError
from fl_lightning.files import read_json

TEXTS = ["${y}", "${oc.env:HOME}", "${", "a ${seed} b", r"\${y}", "${model}", "???", "2024-01-02", "=", "1e5"]


def chain(link, count):
    """Each line refers to the one above it."""
    return "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {link.replace('@', f'*a{n}')}\n" for n in range(count))


PAST_A_LIMIT = {
    "a number in base 60": ("a: 1" + ":59" * 200 + ".5", "a number is too large"),
    "lists": ("a: " + "[" * 100_000 + "]" * 100_000, "nested more than 50"),
    "mappings": ("{a: " * 5000 + "}" * 5000, "nested more than 50"),
    "dashes": ("a:\n" + "- " * 100_000, "nested more than 50"),
    "nested by aliases": (chain("[@]", 500), "nested more than 50"),
    "an alias of itself": ("a: &a [*a]", "nested more than 50"),
    "alias bomb": (chain("[@, @, @, @, @, @, @, @, @]", 12), "more than 100,000 values"),
    "merge bomb": (chain("{<<: [@, @, @, @, @, @, @, @, @]}", 12), "more than 100,000 values"),
    "a long text, often": (f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 200}]", "1 MiB"),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_yaml_past_a_limit_is_refused_in_a_file_and_in_an_override(name):
    text, cause = PAST_A_LIMIT[name]
    Path("big.yaml").write_text(text)
    with pytest.raises(UserError, match=cause):
        read_yaml(Path("big.yaml"))
    with pytest.raises(UserError, match=cause):
        merged(load_layers([], [f"model.init_args={text}"]))


@pytest.mark.parametrize("override", ["a." * 100_000 + "a=1", "a=" + "[" * 150 + "]" * 150], ids=["key", "python"])
def test_a_deep_override_is_refused(override):
    with pytest.raises(UserError, match="nested more than 50"):
        merged(load_layers([], [override]))


def test_references_cannot_multiply_a_config():
    with pytest.raises(UserError, match="more than 100,000 values"):
        merged([{"model": {"init_args": {"a": [0] * 1000, "b": ["${model.init_args.a}"] * 1000}}}])


def test_aliases_and_merge_keys_work_and_an_override_changes_one_place():
    Path("mine.yaml").write_text("a: &shared {x: 1, y: 2}\nb: *shared\nc: {<<: *shared, y: 3}\n")
    found = merged(load_layers(["mine.yaml"], ["b.x=5"]))
    assert found == {"a": {"x": 1, "y": 2}, "b": {"x": 5, "y": 2}, "c": {"x": 1, "y": 3}}


def test_shipped_configs_read_as_omegaconf_reads_them():
    for path in shipped_configs().values():
        assert read_yaml(path) == OmegaConf.to_container(OmegaConf.load(path))


@pytest.mark.parametrize("text", TEXTS)
def test_text_stays_as_typed_in_an_override_a_file_and_a_stored_config(text):
    Path("typed.yaml").write_text(f"seed: 1\ndata:\n  positive: {text}\n")
    expected = {"seed": 1, "data": {"positive": text}}
    Path("stored.yaml").write_text(to_yaml(expected))
    assert merged(load_layers([], ["seed=1", "data.positive=earlier", f"data.positive={text}"])) == expected
    assert merged(load_layers(["typed.yaml"], [])) == expected
    assert merged(load_layers(["stored.yaml"], [])) == expected


def test_any_text_is_stored_and_read_back():
    rng, pieces = random.Random(0), [*"01789e.-+_:#'\"\\ \n\t\x1b\x85\u2028\udc80é*&<~[{", "${", "no", "null", "<<"]
    texts = ["".join(rng.choices(pieces, k=rng.randint(0, 4))) for _ in range(2000)]
    config = {"values": texts, "keys": dict.fromkeys(texts, 1e-5)}
    Path("stored.yaml").write_bytes(to_yaml(config).encode())
    assert read_yaml(Path("stored.yaml")) == config


def test_a_reference_takes_the_last_value_of_its_key():
    Path("mine.yaml").write_text("seed: 1\nwandb: {name: '${data.positive}'}\nclient:\n  epochs: ${seed}\n")
    found = merged(load_layers(["mine.yaml"], ["seed=3", "data.positive=${y}"]))
    assert (found["client"]["epochs"], found["wandb"]["name"]) == (3, "${y}")


@pytest.mark.parametrize("value", ["!!bool maybe", "!!int ''", "!!binary aGk=", "9" * 5000, "{[1]: 2}"], ids=range(5))
def test_a_value_that_yaml_cannot_build_is_a_users_mistake(value):
    Path("odd.yaml").write_text(f"seed: {value}")
    with pytest.raises(UserError, match=r"cannot read odd\.yaml"):
        read_yaml(Path("odd.yaml"))


@pytest.mark.parametrize("depth", [51, 100_000])
def test_deep_json_is_refused(depth):
    Path("deep.json").write_text('{"a":' * depth + "1" + "}" * depth)
    with pytest.raises(UserError, match="nested more than 50"):
        read_json(Path("deep.json"))


def test_json_at_the_limit_is_read():
    text = '{"a":' * 50 + "1" + "}" * 50
    Path("deep.json").write_text(text)
    assert read_json(Path("deep.json")) == json.loads(text)


def test_yes_and_no_are_words_in_a_list_of_categories():
    Path("mine.yaml").write_text("data:\n  ranges: {smoker: [yes, no], age: [0, 1e2]}\n")
    found = merged(load_layers(["mine.yaml"], ["data.ranges.pump=[On, Off]", "data.ignore=[no, name]"]))
    ranges = {"smoker": ["yes", "no"], "age": [0, 100], "pump": ["On", "Off"]}
    assert found["data"] == {"ranges": ranges, "ignore": ["no", "name"]}


def test_a_no_break_space_is_named_as_the_cause():
    Path("pasted.yaml").write_text("seed:\N{NO-BREAK SPACE}3\noutput_dir: run\n", encoding="utf-8")
    with pytest.raises(UserError, match="no-break space"):
        read_yaml(Path("pasted.yaml"))
