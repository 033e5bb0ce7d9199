"""A mask as people save it gives the clean file's classes, or an error that names the cause."""

from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image

from fl_lightning.datamodules import FolderDataModule
from fl_lightning.errors import UserError

MASK = np.zeros((12, 16), np.uint8)
MASK[2:7, 3:9] = 1
AFFINE = np.array([[-1, 0, 0, 30], [0, -1.5, 0, 40], [0, 0, 2, -9], [0, 0, 0, 1]])


def pictures(save, suffix=".png", folders=("images", "labels"), **options):
    images, masks = (Path("tree", name) for name in folders)
    images.mkdir(parents=True)
    masks.mkdir()
    for row in range(6):
        Image.fromarray(np.random.default_rng(row).integers(255, size=MASK.shape, dtype=np.uint8)).save(
            images / f"{row}.png"
        )
        if (mask := save(masks / f"{row}{suffix}", row)) is not None:
            Image.fromarray(mask).save(masks / f"{row}{suffix}")
    return FolderDataModule(root="tree", **options).federate(1, 0)


def test_a_tiff_of_booleans_is_not_inverted():
    data = pictures(lambda path, _: tifffile.imwrite(path, MASK > 0), ".tif")
    assert np.array_equal(data.clients[0].whole()[1][0], MASK)


@pytest.mark.parametrize("folders", [("images", "annotations"), ("Image", "Mask"), ("img", "gt")])
def test_folders_of_images_and_masks_are_not_taken_for_two_classes(folders):
    assert np.array_equal(pictures(lambda *_: MASK, folders=folders).clients[0].whole()[1][0], MASK)


def with_edge(*_):
    return np.maximum(255 * MASK, 128 * np.roll(MASK, 1, axis=1))


@pytest.mark.parametrize(
    ("save", "suffix", "cause"),
    [
        (with_edge, ".png", "value 128 only in thin lines"),
        (lambda path, _: Image.fromarray(MASK).save(path, quality=95), ".jpg", "rather than JPEG"),
        (lambda _, row: 255 * MASK if row else np.dstack([255 * MASK, 0 * MASK, 0 * MASK]), ".png", "with #ff0000"),
        (lambda _, row: 255 * MASK if row else 65535 * MASK.astype(np.uint16), ".png", "with 65535"),
        (lambda path, _: tifffile.imwrite(path, np.stack([1 - MASK, MASK])), ".tif", "2 pages"),
        (lambda path, _: np.save(path, MASK), ".npy", "save masks as PNG"),
    ],
)
def test_masks_that_would_give_other_classes_are_refused(save, suffix, cause):
    with pytest.raises(UserError, match=cause):
        pictures(save, suffix)


def test_a_thin_class_can_be_declared():
    assert pictures(with_edge, ranges={"mask": [0, 128, 255]}).task.objective.outputs == 3


@pytest.mark.parametrize(
    "saved",
    [
        lambda mask: nibabel.Nifti1Image(mask.astype(float), AFFINE, dtype=np.int16),
        lambda mask: nibabel.Nifti1Image(np.where(mask, 1, np.nan), AFFINE),
        lambda mask: nibabel.Nifti1Image(mask, np.eye(4)),
    ],
    ids=["scaled to integers", "no number outside", "from a bare array"],
)
def test_a_volumes_mask_lies_where_it_marks(saved):
    mask = np.stack([MASK, MASK, 0 * MASK], axis=-1)
    for folder in ("images", "labels"):
        Path("tree", folder).mkdir(parents=True)
    for row in range(6):
        nibabel.Nifti1Image((row + 1) * mask + np.eye(16)[row, :, None], AFFINE).to_filename(
            f"tree/images/{row}.nii.gz"
        )
        saved(mask).to_filename(f"tree/labels/{row}.nii.gz")
    data = FolderDataModule(root="tree", pixel_range=[0, 1]).federate(1, 0)
    scan, ids = (data.whole_test or data.test).head(1).whole()
    assert ids.sum() == mask.sum()
    assert (scan[:, 0][ids == 1] == 1).all()


BLACK, RED, GREEN = (0, 0, 0), (255, 0, 0), (0, 255, 0)


def with_palettes(*palettes):
    """The files take turns at the palettes, and use each of their indices."""

    def save(path, row):
        colours = palettes[row % len(palettes)]
        indices = MASK.copy()
        indices[8:, 10:] = len(colours) - 1
        image = Image.fromarray(indices)
        image.putpalette([part for colour in colours for part in colour])
        image.save(path)

    return save


def test_one_index_in_two_colours_is_ambiguous():
    with pytest.raises(UserError, match=r"index 1 is #00ff00 in .*1\.png and #ff0000 in .*0\.png"):
        pictures(with_palettes([BLACK, RED], [BLACK, GREEN]))


def test_colours_mark_the_classes_where_each_file_numbers_them_anew():
    data = pictures(with_palettes([BLACK, RED], [BLACK, GREEN], [BLACK, RED, GREEN]))
    assert data.clients[0].whole()[1].unique().tolist() == [0, 1, 2]


def test_listed_colours_settle_what_palettes_leave_open():
    data = pictures(with_palettes([BLACK, RED], [BLACK, GREEN]), ranges={"mask": ["#ff0000", "#00ff00"]})
    assert data.clients[0].whole()[1].unique().tolist() == [0, 1, 2]
