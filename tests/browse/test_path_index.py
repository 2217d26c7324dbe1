"""A search finds the same with the index as without, whatever has happened since it was made."""

import random
from contextlib import suppress
from types import SimpleNamespace

import pytest

import cowfs
from cowfs import rows as tables
from cowfs.duties import indexing
from cowfs.history import path_index, turns
from cowfs.rows import Label
from cowfs.steps.checkpoints import take
from cowfs.watcher import child
from support import sh, write

NAMES = "a", "b", "d/a", "d/e/b", "moved/a"


@pytest.fixture(autouse=True)
def short_histories(monkeypatch):
    monkeypatch.setattr(path_index, "LAG", 4)


def step(ws, files, kind="step"):
    write(ws.path, files)
    return take(ws._branch, Label(kind=kind, run="agent"))


def steps(ws, count):
    return [step(ws, {"busy": str(number)}) for number in range(count)]


def work(ws, dice):
    roll, name = dice.random(), dice.choice(NAMES)
    if roll < 0.7:
        write(ws.path, {name: str(dice.random())})
    elif roll < 0.9:
        (ws.path / name).unlink(missing_ok=True)
    else:
        sh("rm -rf moved; mv d moved; ln -f a b", ws.path, check=False)
    step(ws, {}, dice.choice(["auto", "step", "step", "step"]))


def prompt(ws):
    head = ws.resolve("@")
    with ws._branch.store.catalogue.writing(ws.id) as rows:
        turns.begin(rows, "agent", "test", "go on", head)


def index_of(ws):
    return path_index.load(ws._branch.store, ws.id)


def searches(ws, questions):
    return [ws.history(path, deleted=gone, limit=limit) for path, gone, limit in questions]


def require_the_same(ws, questions):
    found = searches(ws, questions)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(path_index, "load", lambda *_: path_index.Index())
        patch.setattr(path_index, "update", lambda *_: path_index.Index())
        assert found == searches(ws, questions)
    return found


@pytest.mark.parametrize("seed", range(4))
def test_it_changes_no_answer(ws, tmp_path, seed):
    dice, ours = random.Random(seed), [ws]
    ws.replicas.add("origin", url := str(tmp_path / "replica"), encrypt=False)
    ws.replicas.push()
    other = cowfs.Workspace.clone(url, tmp_path / "clone", store=tmp_path / "other-store")

    def recent(one):
        return dice.choice(one.log(limit=12, branch=one.branch))

    def fork(one):
        if len(ours) < 3:
            name = f"fork-{len(ours)}"
            ours.append(one.fork(name, tmp_path / name, from_=recent(one)))

    def drop(one):
        ws.replicas.push()
        ws.gc(drop=dice.choice(ws.log()))

    def exchange(one):
        other.replicas.push()
        ws.pull()

    def purge(one):
        ws.purge(dice.choice(NAMES))

    events = [
        prompt,
        lambda one: one.rollback(recent(one)),
        lambda one: one.undo(resolve="theirs"),
        lambda one: one.undo(turn=recent(one), resolve="theirs"),
        lambda one: (one.undo(resolve="theirs"), work(one, dice), one.redo(resolve="theirs")),
        lambda one: one.revert(recent(one), resolve="theirs"),
        lambda one: one.revert(step(one, {"a": "1", "b": "1"}), "a", resolve="theirs"),
        lambda one: one.revert("@~1", since=f"@~{dice.randint(2, 6)}", resolve="theirs"),
        lambda one: one.merge(dice.choice(ws.log(limit=12)), resolve="theirs"),
        fork,
        lambda one: (ws.replicas.push(), ws.gc(keep_last=25)),
        drop,
        exchange,
        purge,
    ]
    paths = *NAMES, "d", "moved", "*/a", "never", None
    for event in [*dice.sample(events, len(events)), *dice.choices(events, k=20)]:
        for _ in range(dice.randint(1, 5)):
            work(dice.choice([*ours, ws, ws, other]), dice)
        with suppress(cowfs.Refused, cowfs.NotFound, cowfs.Invalid, cowfs.Conflict):
            event(dice.choice([*ours, ws]))
        asked = [(path, dice.random() < 0.3, None) for path in dice.sample(paths, 3)]
        require_the_same(dice.choice(ours), asked)
    found = require_the_same(ws, [(path, gone, None) for path in paths for gone in (False, True)])
    assert index_of(ws).below and any(history.entries for history in found)


def test_a_search_saves_it_and_the_next_reads_few_rows(ws, monkeypatch):
    early = step(ws, {"early": "1"})
    for _ in range(5):
        ws.rollback(steps(ws, 30)[-2])
    ws.revert(early)
    ws.log("early")
    read, get = [], tables.get_checkpoint
    monkeypatch.setattr(tables, "get_checkpoint", lambda *a: read.append(a[1]) or get(*a))
    assert [entry.taken_back for entry in ws.history("early").entries] == [None, "reverted"]
    assert len(set(read)) < 100


@pytest.mark.parametrize("change", ["drop", "purge"])
def test_a_change_during_an_update_counts_against_it(plain_ws, monkeypatch, change):
    ws, save = plain_ws, path_index._save
    made = step(ws, {"secret": "1"})
    steps(ws, 8)
    (ws.path / "secret").unlink()

    def late(*arguments):
        monkeypatch.setattr(path_index, "_save", lambda *_: None)
        ws.gc(drop=made) if change == "drop" else ws.purge("secret")
        save(*arguments)

    monkeypatch.setattr(path_index, "_save", late)
    path_index.update(ws._branch.store, ws.id)
    assert index_of(ws).below <= tables.timeline_key(made)
    assert bool(index_of(ws).lines) == (change == "drop")
    require_the_same(ws, [("secret", False, None)])


def test_a_purge_leaves_no_mark_of_the_path(plain_ws):
    ws, mark = plain_ws, path_index._mark(b"secret")
    step(ws, {"secret": "1"})
    (ws.path / "secret").unlink()
    steps(ws, 8)
    assert ws.log("secret") and mark in index_of(ws).lines
    ws.purge("secret")
    assert mark not in index_of(ws).lines
    assert not ws.log("secret") and index_of(ws).below and mark not in index_of(ws).lines


def test_a_damaged_file_is_made_again(plain_ws):
    made, _ = step(plain_ws, {"early": "1"}), steps(plain_ws, 8)
    plain_ws.gc()
    (file := plain_ws._branch.access.home / "changed").write_bytes(file.read_bytes()[:-1])
    assert not index_of(plain_ws).below
    assert [one.id for one in plain_ws.log("early")] == [made.id] and index_of(plain_ws).below


def test_the_duty_starts_a_process_only_when_one_is_due(ws, monkeypatch):
    monkeypatch.undo()
    started = []
    host = SimpleNamespace(
        branch=SimpleNamespace(store=ws._branch.store, workspace=ws.id),
        spawn=lambda function: started.append(child.spawn(function)) or started[-1],
    )
    indexing._look(host)
    assert not started
    steps(ws, path_index.LAG)
    newest = ws.log(limit=1)[0]
    indexing._look(host)
    assert not started[0].socket.recv(1)  # It has ended.
    assert index_of(ws).below > tables.timeline_key(newest)
    indexing._look(host)
    assert len(started) == 1
    started[0].close()


def test_an_interrupted_update_is_still_due(plain_ws, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    steps(plain_ws, path_index.LAG + 2)
    monkeypatch.setattr(path_index, "_renewed", interrupt)
    with pytest.raises(KeyboardInterrupt):
        path_index.update(plain_ws._branch.store, plain_ws.id)
    with plain_ws._branch.rows() as rows:
        assert path_index.is_behind(rows)
