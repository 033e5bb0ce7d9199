"""Lays PneumoniaMNIST out as four hospitals would keep it, for docs/hospital.md.

    python examples/site_tables.py data/pneumoniamnist.npz hospitals

The X-rays are real (Kermany et al. 2018, through MedMNIST v2; CC BY 4.0). The sites and the patients are made up: a
patient is 1 to 8 images of one finding and one split. `radiology` keeps DICOM, with the patient only in the header.
"""

import csv
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image
from pydicom import Dataset, uid

SITES = {
    "north": (";", "cp1252"),
    "south": (",", "utf-8-sig"),
    "Zürich": ("\t", "utf-16"),
    "radiology": (";", "cp1252"),
}
"""Each site's separator and encoding, as Excel exports them."""
FINDINGS = ("Normal", "Pneumonia")
SIZE_CHANCES = 0.75 ** np.arange(8) / (0.75 ** np.arange(8)).sum()


def patients(labels: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Groups of 1 to 8 rows with one label; small ones are the most common."""
    for label in np.unique(labels):
        rows = rng.permutation(np.flatnonzero(labels == label))
        while len(rows):
            group, rows = np.split(rows, [rng.choice(8, p=SIZE_CHANCES) + 1])
            yield group


def save_dicom(path: Path, image: np.ndarray, patient: str) -> None:
    """As a radiography system does: 12 bits, with white at zero."""
    dataset = Dataset()
    dataset.SOPClassUID, dataset.PatientID = uid.ComputedRadiographyImageStorage, patient
    dataset.set_pixel_data(np.rint(4095 - image * (4095 / 255)).astype(np.uint16), "MONOCHROME1", 12)
    dataset.save_as(path, enforce_file_format=True)


def write_sites(archive: Path, root: Path, seed: int = 0) -> None:
    arrays, rng = dict(np.load(archive)), np.random.default_rng(seed)
    tables: dict[str, list[list[str]]] = {site: [] for site in SITES}
    for site in SITES:
        (root / site / "images").mkdir(parents=True)
    seen: set[bytes] = set()
    number = 0
    for split in ("train", "val", "test"):
        images, labels = arrays[f"{split}_images"], arrays[f"{split}_labels"].ravel()
        for group in patients(labels, rng):
            number += 1
            site, patient = list(SITES)[number % len(SITES)], f"{number:07}"
            for row in group:
                # PneumoniaMNIST repeats a few X-rays, and one X-ray cannot belong to two patients.
                if (pixels := images[row].tobytes()) in seen:
                    continue
                seen.add(pixels)
                name = f"{split}_{row}.{'dcm' if site == 'radiology' else 'png'}"
                if site == "radiology":
                    save_dicom(root / site / "images" / name, images[row], patient)
                else:
                    Image.fromarray(images[row]).save(root / site / "images" / name)
                tables[site].append([f"images\\{name}", FINDINGS[labels[row]], split, patient])
    for site, (separator, encoding) in SITES.items():
        width = 3 if site == "radiology" else 4
        with (root / site / "findings.csv").open("w", encoding=encoding, newline="") as file:
            rows = [[f"Chest X-rays, {site}", "", "", ""], [""] * 4, ["File", "Finding", "Split", "Patient ID"]]
            csv.writer(file, delimiter=separator).writerows(row[:width] for row in rows + tables[site])


if __name__ == "__main__":
    write_sites(Path(sys.argv[1]), Path(sys.argv[2]))
