import re
from pathlib import Path

from helpers import SMALL, rows


def test_a_reproduction_sets_our_figures_beside_the_papers_and_marks_the_rest(cli):
    options = "data.name=digits", *SMALL, "federation.clients=5", "output_dir=paper"
    status, output = cli("reproduce", "quantization", "--only", "fig1f_flop$", "--seeds", 2, *options)
    table = rows("paper", "eavesdropper.csv")
    assert status == 0 and (table[0]["Seeds"], table[0]["Paper: global, victim, raw"]) == ("2", "60.47, 57.82, 10.00")
    assert re.fullmatch(r"[\d.]+ ± [\d.]+", table[0]["Global, %"]) and table[1]["Seeds"] == "not run"
    assert "reproduce quantization --only '^fig2_flop$'" in output and Path("paper/eavesdropper_curves.png").exists()
    assert Path("paper/figure1.png").exists() and not Path("paper/figure2.png").exists()


def test_every_row_of_every_reproduction_is_a_valid_config():
    from fl_lightning.app.config.schema import Config
    from fl_lightning.app.studies.papers import PAPERS
    from fl_lightning.app.studies.reproduce import _trials

    for tables in PAPERS.values():
        seen = {}
        for row in (row for table in tables for row in table.rows):
            config = Config.from_dict(_trials(row, {})[0].config).as_dict()
            assert seen.setdefault(row.name, config) == config


def test_every_curve_of_a_papers_figure_comes_from_a_row_of_its_table():
    from fl_lightning.app.studies.papers import PAPERS

    for table in (table for tables in PAPERS.values() for table in tables):
        panels = [panel for figure in table.figures.values() for panel in figure.values()]
        assert {name for panel in panels for name, _ in panel.values()} <= {row.name for row in table.rows}


def test_a_curve_gathers_the_seeds_by_round_and_skips_rounds_without_the_metric():
    from fl_lightning.app.reports.panels import curve_of

    first = [{"round": 1}, {"round": 2, "accuracy": 0.0}, {"round": 3, "accuracy": 0.5}]
    second = [{"round": 1, "accuracy": 0.1}, {"round": 2, "accuracy": None}, {"round": 3, "accuracy": 0.7}]
    assert list(curve_of([first, second], "accuracy").items()) == [(1, [0.1]), (2, [0.0]), (3, [0.5, 0.7])]
