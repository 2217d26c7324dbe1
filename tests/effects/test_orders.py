"""In whatever order effects settle and history is edited, a fresh key cannot repeat one unseen."""

import random

import pytest

import cowfs
from cowfs.effects import journal
from effects.acting import step


def held(ws):
    return bool(ws.effects.repeats(label="pay"))


@pytest.mark.parametrize("back_to", ["start", "paid"])
@pytest.mark.parametrize("late", [True, False])
def test_rolling_forward_to_a_revert_holds_its_effect(plain_ws, back_to, late):
    ws = plain_ws
    step(ws, "start")
    ws.effects.prepare("k", label="pay")
    (ws.effects.fail if late else ws.effects.confirm)("k")
    reverted = ws.revert(step(ws, "paid")).head
    ws.rollback(back_to)
    left = ws.rollback(reverted).effects
    assert [effect.key for effect in left] == ["k"] * (back_to == "paid" and not late)
    assert ws.effects.confirm("k").rolled_back
    with pytest.raises(cowfs.Repeat):
        ws.effects.prepare("fresh", label="pay")
    ws.rollback("paid")
    assert not held(ws)


def test_a_merged_revert_holds_its_effect_although_the_fork_undoes_it(plain_ws):
    ws = plain_ws
    ws.effects.once("k", str, label="pay")
    paid, fork = step(ws, "paid"), ws.fork("side")
    fork.revert(paid)
    assert [effect.key for effect in ws.merge(fork).effects] == ["k"]
    fork.rollback(paid)
    assert held(ws)


def test_proposing_a_dropped_effect_again_does_not_lift_its_hold(plain_ws):
    effects, start = plain_ws.effects, step(plain_ws, "start")
    effects.prepare("k", request="5 EUR", required=True)
    effects.fail("k")
    plain_ws.rollback(start, force=True)
    effects.propose("k")
    effects.confirm("k")
    assert effects.repeats(request="5 EUR").key == "k"


class Model:
    """The attempts whose files each branch has, and those whose files it has given up."""

    def __init__(self, ws, dice, forks):
        self.ws, self.dice, self.states, self.attempt = ws, dice, {}, {}
        self.at = {step(ws, "start").id: frozenset()}
        self.branches = [ws, *(ws.fork(name, ws.path.with_name(name)) for name in forks)]
        self.has = {branch.branch: frozenset() for branch in self.branches}
        self.lost = {branch.branch: set() for branch in self.branches}
        self.steps, self.told = {}, []

    def move(self, branch, has, outcome=None):
        name = branch.branch
        if outcome:
            self.at |= {outcome.saved.id: self.has[name], outcome.head.id: has}
        self.lost[name] = (self.lost[name] | self.has[name]) - has
        self.has[name] = has

    def act(self, branch):
        failed = [key for key, state in self.states.items() if state == "failed"]
        key = self.dice.choice([*failed, f"k{len(self.states)}"])
        attempt = self.attempt[key] = key, branch.effects.prepare(key, label=key).attempts
        self.states[key] = self.dice.choice(["failed", "failed", "confirmed"])
        (branch.effects.fail if self.states[key] == "failed" else branch.effects.confirm)(key)
        self.move(branch, self.has[branch.branch] | {attempt})
        taken = step(branch, f"c{len(self.told)}").id
        self.at[taken], self.steps[taken] = self.has[branch.branch], attempt

    def confirm_late(self, branch):
        if failed := [key for key, state in self.states.items() if state == "failed"]:
            self.states[key := self.dice.choice(failed)] = "confirmed"
            branch.effects.confirm(key)

    def revert(self, branch):
        has = self.has[branch.branch]
        # Only a latest attempt: to revert an earlier one holds the key too, to be safe.
        undoable = has & set(self.attempt.values())
        if steps := [taken for taken, attempt in self.steps.items() if attempt in undoable]:
            taken = self.dice.choice(steps)
            self.move(branch, has - {self.steps[taken]}, branch.revert(taken))

    def rollback(self, branch):
        target = self.dice.choice(list(self.at))
        self.move(branch, self.at[target], branch.rollback(target))

    def check(self):
        for key in (key for key, state in self.states.items() if state == "confirmed"):
            given_up = any(self.attempt[key] in lost for lost in self.lost.values())
            is_held = bool(self.ws.effects.repeats(label=key))
            assert is_held or not given_up, (key, self.told)
            assert is_held == given_up or len(self.branches) > 1, (key, self.told)


@pytest.mark.parametrize("forks", [(), ("side",)])
@pytest.mark.parametrize("seed", range(4))
def test_an_effect_is_held_whenever_a_branch_has_given_up_its_files(plain_ws, seed, forks):
    model = Model(plain_ws, dice := random.Random(seed), forks)
    moves = model.act, model.revert, model.rollback, model.confirm_late
    for _ in range(50):
        (move,), branch = dice.choices(moves, [3, 3, 6, 1]), dice.choice(model.branches)
        model.told.append(f"{branch.branch}: {move.__name__}")
        move(branch)
        model.check()
    while "failed" in model.states.values():
        model.confirm_late(plain_ws)
    model.check()
    with plain_ws._branch.rows() as rows:
        assert journal.verify(rows) == []
