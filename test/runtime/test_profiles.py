"""Target profiles as people save them."""

import pytest

import texelc
from texelc.runtime.format.files import profiles
from texelc.runtime.format.target import Target

BOARD = Target("carte d'essai à 4 cœurs", "mobile", compute_units=4)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_encodings_of_windows_editors_and_shells(tmp_path, encoding):
    (tmp_path / "p.json").write_text(profiles.format_profile(BOARD), encoding, newline="\r\n")
    assert profiles.read_profile(tmp_path / "p.json") == BOARD


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (profiles.format_profile(BOARD).encode()[:-20], "not valid JSON"),
        (b"\x08\x8d\xff" * 9, "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (bytes(2 << 20), "larger than"),
    ],
    ids=["truncated", "binary", "nested", "large"],
)
def test_a_file_that_is_no_profile_is_refused(tmp_path, content, message):
    (tmp_path / "p.json").write_bytes(content)
    with pytest.raises(texelc.ArtifactError, match=f"p.json.*{message}"):
        profiles.read_profile(tmp_path / "p.json")
