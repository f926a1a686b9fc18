"""`stretto rm` deletes the model that is named, and nothing else."""

import json

import pytest

from stretto import StrettoError
from stretto.cli import stretto as cli
from stretto.store import library
from tests.support.commands import refusal

NAMES = ["some/A:Q4_K_M", "some/A:UD-Q4_K_M", "some/B:Q8_0"]


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.setenv("STRETTO_CACHE", str(tmp_path))
    for name in NAMES:
        entry = library.Entry(*name.split(":"), "model.gguf", "r", True)
        entry.save()
        entry.path.touch()
    monkeypatch.chdir(tmp_path / "models")
    return tmp_path / "models"


def rm(*names):
    cli(["rm", *names], standalone_mode=False)


def stored():
    return [entry.name for entry in library.entries()]


@pytest.mark.parametrize(
    "name",
    [
        *("", " ", ".", "..", "/", "~", ":", ":Q8_0", "*", "some", "some/", "some/*", "some/.."),
        *("some--a", "some/A/..", "some/A:", "some/A:.", "some/A:..", "some/A:*", "some/A:/"),
        *("some/A:../some--b", "../models", "some/A:Q8_0"),
    ],
)
def test_no_name_reaches_past_one_model(name):
    with pytest.raises(StrettoError):
        rm("some/B", name)
    assert stored() == NAMES


def test_an_empty_name_is_explained():
    assert "name is empty" in refusal("rm", "")
    assert stored() == NAMES


def test_names_may_overlap_and_differ_in_case():
    rm("SOME/a:q4_k_m")
    assert stored() == NAMES[1:]
    rm("some/A", "some/a:UD-Q4_K_M")
    assert stored() == NAMES[2:]


def test_a_link_is_removed_and_what_it_leads_to_stays(models):
    (models / "some--link").symlink_to(models / "some--a")
    (models / "some--b/Q8_0/link").symlink_to(models / "some--a")
    rm("some/link", "some/B")
    assert stored() == NAMES[:2]


def test_a_damaged_entry_cannot_point_elsewhere(models):
    path = models / "some--b/Q8_0/entry.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quant": "../some--a/Q4_K_M"}))
    rm("some/B:Q8_0")
    assert stored() == NAMES[:2]
