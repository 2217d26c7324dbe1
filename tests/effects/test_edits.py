"""What rollback, revert, fork, merge, pick and delete make of the journal, without a plan."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import cowfs
from cowfs.effects import journal
from effects.acting import left, never, step


def act(ws, key, **options):
    return ws.effects.once(key, lambda: f"did {key}", **options)


def test_case_17_a_confirmed_email_is_reported_replayed_and_not_sent_under_a_new_key(ws):
    email = {"label": "email", "target": "ann"}
    act(ws, "earlier")
    start = step(ws, "start")
    act(ws, "k", request="hello", **email)
    assert left(ws.rollback(start)) == ["k"]
    assert ws.effects.once("k", never, request="hello", **email) == "did k"
    with pytest.raises(cowfs.Refused, match="another request"):
        ws.effects.once("k", never, request="goodbye", **email)
    assert ws.effects.repeats(**email).key == "k"
    with pytest.raises(cowfs.Repeat):
        ws.effects.once("fresh", never, **email)
    act(ws, "other", label="email", target="bob")
    act(ws, "fresh", distinct=True, **email)
    assert left(ws.rollback(start)) == ["k", "other", "fresh"]


def test_case_18_an_expired_charge_blocks_a_rollback_but_never_a_restore(ws):
    start = step(ws, "start")
    ws.effects.prepare("charge", ttl=0.01)
    ws.effects.executed("charge")
    step(ws, "paid")
    time.sleep(0.02)
    with pytest.raises(cowfs.Unsettled, match=r"'charge' \(unknown\)"):
        ws.rollback(start)
    assert (ws.path / "paid").exists()
    ws.restore(start, "paid")
    ws.effects.confirm("charge")
    assert left(ws.rollback(start)) == ["charge"]


@pytest.mark.parametrize(
    ("way_out", "state"), [("carry", "proposed"), ("waive", "dropped"), ("force", "dropped")]
)
def test_case_19_a_required_proposal_is_not_dropped_unasked(plain_ws, way_out, state):
    ws, start = plain_ws, plain_ws.checkpoint("start")
    ws.effects.propose("publish", required=True)
    ws.effects.propose("optional")
    with pytest.raises(cowfs.Refused, match="required effect 'publish'"):
        ws.rollback(start)
    if way_out != "force":
        getattr(ws.effects, way_out)("publish")
    ws.rollback(start, force=way_out == "force")
    assert {e.key: e.state for e in ws.effects.list()} == {"publish": state, "optional": "dropped"}
    (entry,) = (entry for entry in ws.effects.entries() if entry.kind == "rollback")
    assert (entry.forced, entry.facts["after"]) == (way_out == "force", start.id)


def test_case_20_parallel_forks_share_one_send(plain_ws):
    forks, sent = [plain_ws.fork(name) for name in "ab"], []

    def send():
        sent.append(1)
        time.sleep(0.1)
        return "receipt"

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda f: f.effects.once("k", send), forks)) == ["receipt"] * 2
    assert [left(plain_ws.merge(fork)) for fork in forks] == [[], []]
    assert sent == [1]


@pytest.mark.parametrize("files_change", [True, False])
def test_rolling_forward_brings_effects_and_proposals_back(plain_ws, files_change):
    ws, start = plain_ws, step(plain_ws, "start")
    act(ws, "k", label="pay")
    ws.effects.propose("later")
    if files_change:
        (ws.path / "receipt").touch()
    assert left(ws.rollback(start)) == ["k"]
    act(ws, "detour")
    assert left(ws.rollback("@saved")) == ["detour"]
    assert ws.effects.repeats(label="pay") is None
    assert ws.effects.show("later").state == "proposed"
    assert left(ws.rollback(start)) == ["k"]


def test_a_dry_run_lists_effects_and_records_nothing(plain_ws):
    start = plain_ws.checkpoint("start")
    act(plain_ws, "k", label="pay")
    before = plain_ws.effects.entries()
    assert left(plain_ws.rollback(start, dry_run=True)) == ["k"]
    assert (plain_ws.effects.entries(), plain_ws.effects.repeats(label="pay")) == (before, None)


def test_a_revert_leaves_behind_only_its_own_steps_effects(plain_ws):
    ws, start = plain_ws, step(plain_ws, "start")
    for name in "abc":
        act(ws, name, label=name)
        step(ws, name)
    assert left(ws.revert("b")) == ["b"]
    assert ws.effects.repeats(label="b").key == "b"
    assert left(ws.rollback("@saved")) == []
    assert ws.effects.repeats(label="b") is None
    assert left(ws.rollback(start)) == ["a", "b", "c"]


def test_a_fork_from_the_past_is_held_like_a_rollback(plain_ws):
    start = plain_ws.checkpoint("start")
    plain_ws.effects.prepare("k", label="pay")
    with pytest.raises(cowfs.Unsettled):
        plain_ws.fork("past", from_=start)
    plain_ws.effects.confirm("k")
    with pytest.raises(cowfs.Repeat):
        plain_ws.fork("past", from_=start).effects.once("fresh", never, label="pay")


def test_merged_effects_belong_to_the_branch_that_took_them(plain_ws):
    ws, start = plain_ws, plain_ws.checkpoint("start")
    fork = ws.fork("side")
    fork.effects.prepare("k")
    assert left(ws.rollback(start)) == []
    for edit in ws.merge, ws.delete_branch:
        with pytest.raises(cowfs.Unsettled):
            edit("side")
    fork.effects.confirm("k")
    ws.merge("side")
    merged = step(ws, "merged")
    ws.delete_branch("side")
    assert not ws.effects.show("k").rolled_back
    assert left(ws.rollback(merged)) == []
    assert left(ws.rollback(start)) == ["k"]


def test_deleting_a_branch_keeps_its_effects_and_asks_about_its_promises(plain_ws):
    fork = plain_ws.fork("side")
    act(fork, "k", label="pay")
    fork.effects.propose("publish", required=True)
    with pytest.raises(cowfs.Refused, match="required"):
        plain_ws.delete_branch("side")
    plain_ws.effects.carry("publish")
    plain_ws.delete_branch("side")
    assert plain_ws.effects.repeats(label="pay").key == "k"
    assert plain_ws.effects.show("publish").owed
    assert left(plain_ws.fork("side").rollback()) == []


def test_rivals_only_propose_what_cannot_be_taken_back(plain_ws):
    winner, loser = (plain_ws.fork(name, group="fix") for name in ("winner", "loser"))
    for rival in loser, loser.fork("nested"):
        with pytest.raises(cowfs.Refused, match="rivals"):
            rival.effects.once("publish", never)
    plain_ws.delete_branch("nested")
    for rival in loser, winner:
        rival.effects.propose("publish", required=True)
        act(rival, f"preview {rival.branch}", reversible=True)
    assert left(plain_ws.pick(winner)) == ["preview loser"]
    assert plain_ws.effects.show("publish").owed
    assert act(plain_ws, "publish") == "did publish"


def test_an_effect_that_set_out_before_an_edit_is_denied(plain_ws):
    epoch = plain_ws.effects.epoch
    plain_ws.rollback()
    with pytest.raises(cowfs.Refused, match="set out before"):
        plain_ws.effects.once("k", never, epoch=epoch)


def test_a_step_that_cannot_roll_back_says_so_and_keeps_the_files(plain_ws, caplog):
    with pytest.raises(TimeoutError), plain_ws.step("pay"):
        (plain_ws.path / "order").touch()
        plain_ws.effects.prepare("charge")
        raise TimeoutError
    assert (plain_ws.path / "order").exists()
    assert "'charge'" in caplog.text


@pytest.mark.parametrize("seed", range(2))
def test_any_rollback_lists_exactly_the_effects_that_its_target_has_not_seen(ws, seed):
    dice, fork = random.Random(seed), ws.fork("side", ws.path.with_name("side"))
    seen = {"main": set(), "side": set()}
    seen_at = {ws.head: set()}
    for number in range(60):
        branch, move = dice.choice([ws, fork]), dice.random()
        if move < 0.4:
            act(branch, f"k{number}")
            seen[branch.branch] = seen[branch.branch] | {f"k{number}"}
        elif move < 0.7:
            seen_at[step(branch, f"c{number}").id] = seen[branch.branch]
        else:
            target = dice.choice(list(seen_at))
            outcome = branch.rollback(target)
            assert set(left(outcome)) == seen[branch.branch] - seen_at[target]
            seen_at[outcome.saved.id], seen[branch.branch] = seen[branch.branch], seen_at[target]
    with ws._branch.rows() as rows:
        assert journal.verify(rows) == []


@pytest.mark.parametrize("required", [False, True])
def test_an_effect_that_is_confirmed_after_it_failed_and_was_rolled_past_is_held(
    plain_ws, required
):
    effects, start = plain_ws.effects, step(plain_ws, "start")
    effects.prepare("k", label="pay", required=required)
    effects.fail("k")
    assert left(plain_ws.rollback(start, force=required)) == []
    assert (effects.show("k").rolled_back, effects.repeats(label="pay")) == (False, None)
    assert effects.confirm("k").rolled_back
    with pytest.raises(cowfs.Repeat):
        effects.once("fresh", never, label="pay")


@pytest.mark.parametrize("in_flight", [False, True])
def test_only_the_attempt_that_succeeded_counts_as_seen(plain_ws, in_flight):
    effects, start = plain_ws.effects, step(plain_ws, "start")
    effects.prepare("k", label="pay")
    if not in_flight:
        effects.fail("k")
    first_attempt = plain_ws.rollback(start, force=in_flight).saved
    effects.fail("k")
    act(plain_ws, "k", label="pay")
    assert (effects.show("k").rolled_back, effects.repeats(label="pay")) == (False, None)
    assert left(plain_ws.rollback(first_attempt)) == ["k"]
    assert effects.repeats(label="pay").key == "k"
    plain_ws.rollback("@saved")
    assert effects.repeats(label="pay") is None


def test_an_effect_stays_held_until_every_revert_of_its_step_is_undone(plain_ws):
    ws = plain_ws
    act(ws, "k", label="pay")
    (ws.path / "invoice").touch()
    paid = step(ws, "receipt")
    once = ws.revert(paid, "receipt").head
    ws.revert(paid, "invoice")
    ws.rollback(once)
    assert ws.effects.repeats(label="pay").key == "k"
    ws.rollback(paid)
    assert ws.effects.repeats(label="pay") is None
