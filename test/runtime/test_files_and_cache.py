"""Saving over files, and the disk cache's size limit."""

import os
import subprocess
import sys

import pytest

import texelc
from texelc.runtime.common import cache, files


def save(path, content=b"new"):
    with files.replacing(path) as file:
        file.write(content)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444, 0o775])
def test_a_file_and_its_draft_keep_the_mode_of_the_one_replaced(tmp_path, mode):
    path = tmp_path / "private"
    path.write_bytes(b"old")
    path.chmod(mode)
    os.utime(path, (1, 1))
    with files.replacing(path) as file:
        assert os.fstat(file.fileno()).st_mode & 0o777 == mode
    assert path.stat().st_mode & 0o777 == mode
    assert path.stat().st_mtime > 1


def test_a_new_file_has_the_usual_mode(tmp_path):
    save(tmp_path / "ours")
    (tmp_path / "usual").touch()
    assert (tmp_path / "ours").stat().st_mode == (tmp_path / "usual").stat().st_mode


def test_a_save_removes_the_draft_of_a_killed_writer_but_not_of_a_live_one(tmp_path):
    script = "from texelc.runtime.common.files import replacing\nwith replacing('slow'): print(flush=True); input()"
    (tmp_path / ".texelc-notes.tmp").touch()
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, stdin=-1, stdout=-1) as writer:
        writer.stdout.readline()
        save(tmp_path / "other")
        assert len(list(tmp_path.glob(".texelc-*"))) == 2
        writer.kill()
    save(tmp_path / "other")
    assert sorted(os.listdir(tmp_path)) == [".texelc-notes.tmp", "other"]


@pytest.fixture
def add(tmp_path, monkeypatch):
    """Writes entries to a cache of 4,500 bytes, each as if it were a second after the one before."""
    monkeypatch.setenv("TEXELC_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TEXELC_CACHE_LIMIT", "4500")

    def write(number, section="binaries", size=1000):
        path = cache.entry_path(section, str(number))
        cache.write_entry(path, bytes(size - 32))
        if path.exists():
            os.utime(path, (number, number))
        return path

    return write


def test_the_least_recently_used_entry_of_any_section_is_evicted(add):
    paths = [add(0), add(1, "plans"), add(2), add(3)]
    assert cache.read_entry(paths[0]) == bytes(968)
    paths.append(add(4))
    assert [path.exists() for path in paths] == [True, False, True, True, True]


def test_an_entry_over_the_limit_evicts_nothing(add):
    assert [path.exists() for path in (add(0), add(1, size=5000))] == [True, False]


@pytest.mark.parametrize("ledger", [None, b"torn"])
def test_a_cache_without_a_sound_ledger_is_measured_and_other_files_are_spared(add, tmp_path, monkeypatch, ledger):
    paths = [add(number) for number in range(4)]
    (notes := tmp_path / "binaries" / "notes").write_bytes(bytes(9000))
    os.utime(notes, (0, 0))
    (tmp_path / "texelc.ledger").unlink()
    if ledger:
        (tmp_path / "texelc.ledger").write_bytes(ledger)
    monkeypatch.setenv("TEXELC_CACHE_LIMIT", "2.5 kB")
    paths += [add(4), notes]
    assert [path.exists() for path in paths] == [False, False, False, True, True, True]


def test_the_limit_must_be_a_size(add, monkeypatch):
    monkeypatch.setenv("TEXELC_CACHE_LIMIT", "lots")
    with pytest.raises(texelc.OptionError, match='TEXELC_CACHE_LIMIT: "lots" is not a size'):
        add(0)
