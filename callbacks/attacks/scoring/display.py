"""Shows reconstructions, beside their originals where those are known."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fl_lightning import Scoring, Table, leakage
from fl_lightning.callbacks.attacks.scoring.candidates import Matched, owner_of, share
from fl_lightning.callbacks.attacks.sites import COHORT, site_words
from fl_lightning.tasks import Column, Image, Row

MOST_GRIDS, MOST_ROWS = 20, 500


def show(scoring: Scoring, parts: Sequence[Matched], scores: leakage.Scores, prefix: str) -> None:
    """Logs a picture for each client, and a table with a row for each example."""
    subject = parts[0].candidates.subject
    if isinstance(table := subject.scale.modality, Row) and table.columns:
        _show_rows(scoring, parts, table, prefix)
        return
    pictures = subject.scale.modality.pictures
    for own in sorted(parts, key=lambda own: -share(own.found.recovered))[:MOST_GRIDS]:
        client = owner_of(own.candidates.clients)
        title, found, count = _heading(client, scoring), own.found, len(own.owners)
        results: list[Tensor | str | None]
        if subject.inputs is not None and isinstance(subject.inputs.modality, Image):
            originals = subject.inputs.modality.pictures(torch.cat(list(map(subject.inputs.read, own.truth))))
            label, results = "identified", ["yes" if hit else "no" for hit in found.reidentified]
            title += f" no image is rebuilt; features re-identify {int(found.reidentified.sum())} of {count}."
        else:
            originals, label = pictures(found.originals), "rebuilt"
            results = [image if hit else None for image, hit in zip(pictures(found.images), found.matched, strict=True)]
            title += f" {int(found.recovered.sum())} of {count} {subject.kind} recovered,"
            title += f" {int(found.reidentified.sum())} re-identified ({own.candidates.setting})."
        # A picture has room for few examples, and must not hide a leak of one among hundreds.
        order = (2 * found.recovered + found.reidentified).argsort(descending=True, stable=True).tolist()
        cells = {"original": [originals[row] for row in order], label: [results[row] for row in order]}
        grid = leakage.image_grid(cells, f"{title} The worst leaks come first.")
        scoring.log_picture(prefix + _picture_name(client), grid)
    every, clients = scores.reconstructions, torch.cat([own.owners for own in parts]).tolist()
    sides = (leakage.to_picture(pictures(side[:MOST_ROWS])) for side in (every.originals, every.images))
    figures = (values.double().tolist() for values in scores.per_image.values())
    rows = [list(row) for row in zip(clients, *sides, *figures, strict=False)]
    columns = ["client", "original", "reconstruction", *scores.per_image]
    scoring.log_table(f"{prefix}images_table", Table(columns, rows))


def _show_rows(scoring: Scoring, parts: Sequence[Matched], table: Row, prefix: str) -> None:
    """The same in the table's own columns and units, with each original above its reconstruction."""
    names, logged = [column.name for column in table.columns], list[list]()
    for own in sorted(parts, key=lambda own: -share(own.found.recovered))[:MOST_GRIDS]:
        client, found = owner_of(own.candidates.clients), own.found
        is_right = table.right_cells(found.originals, found.images)
        order = (found.reidentified + is_right.double().mean(1)).argsort(descending=True, stable=True)
        shown = order[found.matched[order]][:MOST_ROWS]
        originals, rebuilt = (
            _written(table.columns, table.cells(side[shown])) for side in (found.originals, found.images)
        )
        lines = []
        for row, original, guess in zip(shown.tolist(), originals, rebuilt, strict=True):
            lines += [leakage.TableRow("original", original), leakage.TableRow("rebuilt", guess, ~is_right[row])]
            logged += [[int(own.owners[row]), line.label, *line.cells] for line in lines[-2:]]
        title = f"{_heading(client, scoring)} {share(is_right):.0%} of the cells of {len(is_right)} rows are right"
        title += f" ({own.candidates.setting}). The worst leaks come first, and wrong cells are red."
        scoring.log_picture(prefix + _picture_name(client), leakage.table_picture(names, lines, title))
    scoring.log_table(f"{prefix}rows_table", Table(["(client)", "(row)", *names], logged[: 2 * MOST_ROWS]))


def _written(columns: Sequence[Column], cells: Tensor) -> list[list[str]]:
    return [[column.text(cell) for column, cell in zip(columns, row, strict=True)] for row in cells.tolist()]


def show_unscored(scoring: Scoring, client: int, vectors: Tensor, prefix: str) -> None:
    """Logs candidates alone. Unless they are a table's rows, their preprocessing is unknown, and each is stretched."""
    task, title = scoring.data.task, f"{_heading(client, scoring)} unscored reconstructions, the most trusted first."
    side = math.isqrt(vectors.shape[1] // 3)
    likely = [*([task.modality] if task else []), Image((3, side, side)), Row(vectors.shape[1:])]
    modality = next(own for own in likely if math.prod(own.shape) == vectors.shape[1])
    if isinstance(modality, Row) and (columns := modality.columns):
        cells = torch.stack([column.cells(vectors[:MOST_ROWS]) for column in columns], dim=1)
        lines = [leakage.TableRow("rebuilt", row) for row in _written(columns, cells)]
        picture = leakage.table_picture([column.name for column in columns], lines, title)
    else:
        low, high = vectors.aminmax(dim=1, keepdim=True)
        stretched = (vectors - low) / (high - low).clamp(min=1e-30)
        picture = leakage.image_grid({"rebuilt": list(modality.pictures(stretched.view(-1, *modality.shape)))}, title)
    scoring.log_picture(prefix + _picture_name(client), picture)


def _heading(client: int, scoring: Scoring) -> str:
    whose = "The sum" if client == COHORT else site_words(scoring.site_name(client), capital=True)
    return f"{whose}, round {scoring.round}:"


def _picture_name(client: int) -> str:
    return "sum" if client == COHORT else f"client_{client}"
