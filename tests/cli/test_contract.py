"""What is released stays: names, signatures, commands, flags and JSON keys."""

import inspect

import pytest

import cowfs
from cli import surface
from support import cli_json, write


def test_nothing_released_is_removed_or_changed():
    assert surface.broken(surface.SNAPSHOT.read_text().splitlines(), surface.current()) == []


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        ("def f(a: str, b: int = 1, *, c: bool = False, d: int = 0) -> str", True),
        ("def f(a: str | bytes = '', b: int = 1, c: bool = False) -> str", True),
        ("def f(a: str, b: int = 1, *, c: bool = False, d: int) -> str", False),
        ("def f(a: str, b: int = 1) -> str", False),
        ("def f(x: str, b: int = 1, *, c: bool = False) -> str", False),
        ("def f(a: str, x: int = 0, b: int = 1, *, c: bool = False) -> str", False),
        ("def f(a: str, *, b: int = 1, c: bool = False) -> str", False),
        ("def f(a: str, b: int = 2, *, c: bool = False) -> str", False),
        ("def f(a: bytes, b: int = 1, *, c: bool = False) -> str", False),
        ("def f(a: str, b: int = 1, *, c: bool = False) -> str | None", False),
        ("def g(a: str, b: int = 1, *, c: bool = False) -> str", False),
        ("$ cowfs fork: [NAME] [FOLDER] [MORE...]", True),
        ("$ cowfs fork: NAME FOLDER", False),
        ("$ cowfs fork: NAME", False),
        ("$ cowfs fork: NAME [FOLDER] --GROUP", False),
        ("Status.pid: str", False),
    ],
)
def test_additions_are_compatible_and_other_changes_are_not(new, compatible):
    released = {
        "def": "def f(a: str, b: int = 1, *, c: bool = False) -> str",
        "$": "$ cowfs fork: NAME [DIR]",
        "Status.pid:": "Status.pid: int",
    }[new.split()[0]]
    assert surface.broken([released], [new]) == ([] if compatible else [released])


def test_json_output_keeps_its_keys(project, tmp_path):
    def has(keys, *words, each=None):
        found = cli_json(*words, cwd=tmp_path if words[0] == "clone" else project)
        assert set(keys.split()) <= (found[each][0] if each else found).keys(), words

    write(project, {"a": "1"})
    has("path store pid", "mount")
    has("mounted pid branch head store", "status")
    write(project, {"a": "2"})
    has("path change", "diff", each="changes")
    has("id", "checkpoint", "two")
    has("id name message parents time", "log", each="checkpoints")
    has("saved conflicts", "revert", "two")
    has("saved effects", "rollback", "two")
    has("saved", "restore", "two~1", "a")
    has("path", "fork", "side", tmp_path / "side")
    has("saved conflicts", "merge", "side")
    has("path", "fork", "rival", "--group", "fix")
    has("saved", "pick", "rival")
    for words in ("propose", "k"), ("show", "k"), ("list",):
        has("key state", "effect", *words, each="effects")
    health = "name source_bytes replica_bytes pushed_at verified_at ok"
    for words in ("add", "copy", tmp_path / "copy", "--no-encrypt"), ("push",), ("status",):
        has(health, "replica", *words, each="replicas")
    has("path", "clone", tmp_path / "copy", tmp_path / "clone")
    has("ok", "fsck")


def test_every_public_name_and_method_has_a_docstring():
    public = {name: getattr(cowfs, name) for name in cowfs.__all__}
    for part in "Workspace", "Effects", "Leases", "Plans", "Replicas", "Config":
        members = inspect.getmembers(public[part])
        public |= {f"{part}.{name}": member for name, member in members if name[0] != "_"}
    assert [name for name, member in public.items() if not member.__doc__] == []
