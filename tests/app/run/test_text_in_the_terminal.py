"""Names and cells are shown as text, and a long one is shortened."""

import unicodedata
from pathlib import Path

import pytest

from fl_lightning.app.config.files import read_yaml
from fl_lightning.errors import UserError
from fl_lightning.text import brief, printable

SITE = "north\x1b]0;title\x07\x9b2J"
TABLE = ("data.name=table", "data.root=table.csv", "federation.rounds=1", "wandb.mode=disabled", "output_dir=run")


def write_table(odd_cell="50"):
    rows = [f"{odd_cell if n == 7 else n},{('${y}', 'well')[n % 2]},{(SITE, 'south')[n % 3 > 0]}" for n in range(150)]
    Path("table.csv").write_text("\n".join(["age,label,site", *rows]), encoding="utf-8")


def controls_in(text):
    return {character for character in text if unicodedata.category(character) == "Cc"} - {"\n"}


def test_no_control_character_is_left_and_other_text_is_kept():
    assert controls_in(printable("".join(map(chr, range(0x3000))))) == set()
    assert printable("Zoë's 病院 C:\\data\nnext") == "Zoë's 病院 C:\\data\nnext"


@pytest.mark.parametrize("piece", ["x", "a b", "it's ", "a\n", "\x1b"])
def test_a_long_value_leaves_the_place_and_the_remedy_in_view(piece):
    message = str(UserError(f"table.csv, row 9: '{piece * 100_000}' is no number; set data.ignore"))
    assert len(message) < 1000
    assert message.startswith("table.csv, row 9: '")
    assert message.endswith("' is no number; set data.ignore")
    assert brief(message) == message


def test_odd_names_train_resume_and_predict_as_text(cli):
    write_table()
    commands = [
        ("train", *TABLE, "data.partition=natural", "data.positive=${y}", "callbacks.analytic_inversion={}"),
        ("train", "--resume", "run", "federation.rounds=2"),
        ("predict", "run", "table.csv"),
    ]
    for command in commands:
        status, output = cli(*command)
        assert status == 0, output
        assert controls_in(output) == set()
    assert read_yaml(Path("run/config.yaml"))["data"]["positive"] == "${y}"


def test_a_bad_cell_is_shortened_and_spelt_out(cli):
    write_table("\x1b[31m" + "x" * 100_000)
    status, output = cli("train", *TABLE)
    assert status == 2
    assert r"\x1b[31mxxx" in output
    assert len(output) < 1000


def test_a_line_break_in_a_name_does_not_start_a_message_of_its_own(cli):
    _, output = cli("train", "--config", "a\nwarning: b.yaml")
    assert "\nwarning:" not in output
