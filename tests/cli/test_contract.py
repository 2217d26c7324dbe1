"""The keys that scripts rely on, and the public names."""

import inspect

import cowfs
from support import cli_json, write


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
