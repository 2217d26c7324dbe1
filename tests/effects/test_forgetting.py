"""No sequence of edits loses sight of an effect, or of a promise that a branch still holds."""

import pytest

import cowfs
from cowfs.effects import journal
from effects.acting import left


def pay(ws, key="k"):
    ws.effects.once(key, lambda: "paid", label="pay")
    (ws.path / key).touch()
    return ws.checkpoint(message="paid")


def assert_held(ws):
    with pytest.raises(cowfs.Repeat):
        ws.effects.once("fresh", lambda: pytest.fail("it paid twice"), label="pay")


@pytest.mark.parametrize("then", ["nothing", "replay", "revert again"])
def test_a_rollback_past_an_effect_and_its_revert_keeps_it_held(plain_ws, then):
    ws, start = plain_ws, plain_ws.checkpoint("start")
    undone = ws.revert(pay(ws)).head
    if then == "replay":
        pay(ws)
    elif then == "revert again":
        ws.revert(undone)
    assert left(ws.rollback(start)) == ["k"]
    assert_held(ws)
    ws.rollback(undone)
    assert_held(ws)


def test_merging_a_fork_of_a_fork_brings_the_effects_that_it_inherited(plain_ws):
    start, first = plain_ws.checkpoint("start"), plain_ws.fork("first")
    first.effects.prepare("k", label="pay")
    second = first.fork("second")
    with pytest.raises(cowfs.Unsettled):
        plain_ws.merge(second)
    first.effects.confirm("k")
    plain_ws.merge(second)
    assert left(plain_ws.rollback(start)) == ["k"]
    assert_held(plain_ws)


def test_deleting_the_last_heir_of_an_effect_leaves_it_behind(plain_ws):
    first = plain_ws.fork("first")
    first.effects.once("k", lambda: "paid", label="pay")
    first.effects.propose("publish", required=True)
    first.fork("second")
    plain_ws.delete_branch("first")
    with pytest.raises(cowfs.Refused, match="required effect 'publish'"):
        plain_ws.delete_branch("second")
    plain_ws.effects.waive("publish")
    plain_ws.delete_branch("second")
    assert_held(plain_ws)


def test_a_branch_that_was_given_anothers_reply_rolls_back_past_it(plain_ws):
    start, side = plain_ws.checkpoint("start"), plain_ws.fork("side")
    side.effects.once("k", lambda: "paid", label="pay")
    pay(plain_ws)
    assert left(plain_ws.rollback(start)) == ["k"]
    assert_held(plain_ws)


@pytest.mark.parametrize("force", [False, True])
def test_a_forks_rollback_leaves_its_parents_proposals_alone(plain_ws, force):
    start = plain_ws.checkpoint("start")
    plain_ws.effects.propose("publish", required=True)
    plain_ws.effects.propose("optional")
    plain_ws.fork("side").rollback(start, force=force)
    assert [effect.state for effect in plain_ws.effects.list()] == ["proposed"] * 2
    with pytest.raises(cowfs.Refused, match="required effect 'publish'"):
        plain_ws.rollback(start)


def test_a_bare_checkpoint_marks_the_moment_after_an_effect(ws):
    start = ws.checkpoint()
    ws.effects.once("k", lambda: "paid", label="pay")
    after = ws.checkpoint()
    assert ws.checkpoint().id == after.id != start.id
    assert left(ws.rollback(after)) == []
    assert left(ws.rollback(start)) == ["k"]


def test_force_passes_an_unreadable_entry_and_holds_new_effects(plain_ws):
    ws, start = plain_ws, plain_ws.checkpoint("start")
    pay(ws)
    with ws._branch.store.catalogue.writing(ws.id) as rows:
        rows.put(journal.LINK, f"{1:012d}", journal.Link(b"\xc1", b""))
    with pytest.raises(cowfs.Damaged, match="cannot be read"):
        ws.rollback(start)
    ws.rollback(start, force=True)
    assert not (ws.path / "k").exists()
    with pytest.raises(cowfs.Refused, match="held"):
        ws.effects.once("fresh", lambda: pytest.fail("it paid twice"), label="pay")
    assert ws.effects.entries(after=1)[-1].forced
    ws.rollback(start)
