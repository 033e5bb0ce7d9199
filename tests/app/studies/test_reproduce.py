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


def test_every_row_of_every_reproduction_is_a_valid_config():
    from fl_lightning.app.config.schema import Config
    from fl_lightning.app.studies.papers import PAPERS
    from fl_lightning.app.studies.reproduce import _trials

    for tables in PAPERS.values():
        seen = {}
        for row in (row for table in tables for row in table.rows):
            config = Config.from_dict(_trials(row, {})[0].config).as_dict()
            assert seen.setdefault(row.name, config) == config
