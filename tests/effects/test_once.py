"""An action happens at most once for its key."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

import cowfs
from effects.acting import never


def times_out():
    raise TimeoutError


def leave_unknown(effects, key):
    with pytest.raises(TimeoutError):
        effects.once(key, times_out)


@pytest.fixture
def effects(plain_ws):
    return plain_ws.effects


@pytest.mark.parametrize("reply", [None, 0, "é", b"\xff", {"a": [1, 2.5]}, "x" * 100_000], ids=type)
def test_a_repeat_gets_the_first_reply(effects, reply):
    assert effects.once("k", lambda: reply) == reply
    assert effects.once("k", never) == reply


def test_the_action_and_the_check_get_the_request_if_they_need_it(effects):
    assert effects.once("k", lambda request: request["n"] + 1, request={"n": 1}) == 2
    with pytest.raises(cowfs.Invalid, match="several arguments"):
        effects.once("j", lambda a, b: None)
    assert effects.get("j") is None


def test_a_key_is_bound_to_its_request_and_target_but_not_to_the_order_of_fields(effects):
    effects.once("k", lambda: "sent", request={"a": 1, "b": 2}, target="x")
    assert effects.once("k", never, request={"b": 2, "a": 1}) == "sent"
    with pytest.raises(cowfs.Refused, match="another request"):
        effects.once("k", never, request={"a": 1, "b": 3})
    with pytest.raises(cowfs.Refused, match="another target"):
        effects.once("k", never, request={"a": 1, "b": 2}, target="y")


def test_an_exception_leaves_it_unknown_until_an_operator_settles_it(effects):
    leave_unknown(effects, "k")
    assert effects.show("k").state == "unknown"
    with pytest.raises(cowfs.Unsettled):
        effects.once("k", never)
    effects.fail("k")
    assert effects.once("k", lambda: "second") == "second"
    assert effects.show("k").attempts == 2


def test_the_check_settles_an_unknown_effect_only_when_it_can_tell(effects):
    for key in "yes", "no", "unsure":
        leave_unknown(effects, key)
    assert effects.once("yes", never, check=lambda: "found") == "found"
    assert effects.once("no", lambda: "again", check=lambda: False) == "again"
    for answer, error in (None, cowfs.Unsettled), ([], cowfs.Invalid):
        with pytest.raises(error):
            effects.once("unsure", never, check=lambda answer=answer: answer)
    assert [effect.key for effect in effects.list(only_open=True)] == ["unsure"]


def test_an_action_that_says_it_sent_nothing_may_be_tried_again(effects):
    def refused():
        raise cowfs.NotSent("connection refused")

    with pytest.raises(cowfs.NotSent):
        effects.once("k", refused)
    assert effects.once("k", lambda: 1) == 1


@pytest.mark.parametrize("reply", [object(), bytes(2 << 20)], ids=type)
def test_a_reply_that_cannot_be_kept_still_spends_the_key(effects, reply):
    assert effects.once("k", lambda: reply) is reply
    with pytest.raises(cowfs.NotFound, match="already happened"):
        effects.once("k", never)


@pytest.mark.parametrize(
    "bad", [{"key": ""}, {"key": "é" * 151}, {"request": bytes(2 << 20)}, {"label": "x" * 5000}]
)
def test_input_past_a_limit_is_refused_before_anything_happens(effects, bad):
    with pytest.raises(cowfs.Invalid):
        effects.once(**{"key": "k", "action": never} | bad)
    assert effects.entries() == []


def test_racing_retries_of_an_unknown_effect_send_once(effects):
    leave_unknown(effects, "k")
    sent = []

    def send():
        time.sleep(0.05)
        sent.append(1)
        return "receipt"

    def retry(_):
        return effects.once("k", send, check=lambda: "receipt" if sent else False)

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(retry, range(8))) == {"receipt"}
    assert sent == [1]


def test_nobody_can_call_it_failed_while_it_runs(effects):
    def send():
        with pytest.raises(cowfs.Unsettled):
            effects.fail("k")
        return "sent"

    assert effects.once("k", send) == "sent"


def test_a_prepared_effect_turns_unknown_when_its_holder_ends(effects):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as holder:
        effects.prepare("k", holder=holder.pid)
        assert effects.executed("k").state == "executed"
        with pytest.raises(cowfs.Unsettled, match="in flight"):
            effects.prepare("k")
    assert effects.show("k").state == "unknown"
    effects.confirm("k", "late")
    assert (effects.prepare("k").state, effects.reply("k")) == ("confirmed", "late")


def test_steps_out_of_order_are_refused(effects):
    effects.propose("k")
    with pytest.raises(cowfs.Refused, match="proposed"):
        effects.confirm("k")
    effects.prepare("k")
    effects.confirm("k", "first")
    effects.confirm("k", "second")
    with pytest.raises(cowfs.Refused, match="confirmed"):
        effects.fail("k")
    assert effects.reply("k") == "first"


def test_compensations_run_newest_first_and_leave_the_keys_spent(plain_ws, effects):
    start, undone = plain_ws.checkpoint("start"), []
    effects.propose("c")
    for key in "abc":
        effects.once(key, lambda: None, reversible=key != "b")
    plain_ws.rollback(start)
    for _ in range(2):
        effects.compensate(rolled_back=True, action=lambda effect: undone.append(effect.key))
    assert undone == ["c", "a"]
    assert effects.show("compensate:a").state == "confirmed"
    with pytest.raises(cowfs.Refused, match="compensated"):
        effects.once("a", never)


def test_a_lease_fences_its_target(plain_ws, effects):
    leases = plain_ws.leases
    first = leases.acquire("db", owner="one")
    for attempt in lambda: leases.acquire("db"), lambda: effects.once("k", never, target="db"):
        with pytest.raises(cowfs.Refused, match="leased to 'one'"):
            attempt()
    effects.prepare("k", target="db", token=first.token)
    leases.renew("db", first.token, ttl=0.001)
    time.sleep(0.002)
    assert [lease.state for lease in leases.list()] == ["expired"]
    with pytest.raises(cowfs.Refused, match="no recorded outcome"):
        leases.acquire("db", examined="fine")
    effects.confirm("k")
    with pytest.raises(cowfs.Refused, match="has expired"):
        leases.acquire("db")
    second = leases.acquire("db", examined="fine")
    assert second.token > first.token
    with pytest.raises(cowfs.Refused, match="does not hold"):
        effects.once("late", never, target="db", token=first.token)
    with pytest.raises(cowfs.Refused, match="does not hold"):
        leases.release("db", first.token)
    assert effects.once("ours", lambda: 1, target="db") == 1
    leases.release("db", second.token)
    assert leases.list() == []


def test_an_effect_whose_entry_cannot_be_replicated_never_starts(plain_ws, effects):
    plain_ws.config.set("replica.effects_wait", "true")
    with pytest.raises(cowfs.Refused, match="replica"):
        effects.once("k", never)
    assert effects.show("k").state == "failed"


def test_a_lease_may_be_as_good_as_endless(plain_ws):
    assert plain_ws.leases.acquire("db", ttl=timedelta.max).expires.year > 2100
