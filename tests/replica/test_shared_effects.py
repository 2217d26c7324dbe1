"""A key is spent once across all the clones that share a replica."""

import os
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import pytest

import cowfs
from cowfs.replica.rows import replicas
from cowfs.replica.sharing import Claims
from cowfs_store.replica.errors import Unreachable
from cowfs_store.replica.spent import SpentKey
from cowfs_store.store import Store
from effects.acting import never
from support import cli, cli_json, eventually

RACER = """
import os, sys, cowfs
folder, store, ledger, keys = sys.argv[1:]
ws = cowfs.Workspace.open(folder, store=store)

def act(key):
    with open(ledger, "a") as file:
        file.write(key + "\\n")
    return ws.id

for number in range(int(keys)):
    print("ready", flush=True)
    sys.stdin.readline()
    print(ws.effects.once(f"key-{number}", act, request=f"key-{number}"), flush=True)
"""
DYING = """
import os, sys, cowfs
cowfs.Workspace.open(sys.argv[1], store=sys.argv[2]).effects.once("pay", lambda: os._exit(9))
"""


def not_sent():
    raise cowfs.NotSent("The server refused the connection.")


@pytest.fixture
def pair(plain_ws, folder_url, add_replica, clone, no_fuse):
    add_replica(plain_ws, folder_url)
    plain_ws.replicas.share_effects()
    return plain_ws, clone(folder_url)


def test_racing_clones_act_once_and_all_get_the_reply(
    plain_ws, replica_url, add_replica, clone, no_fuse, tmp_path
):
    add_replica(plain_ws, replica_url)
    plain_ws.replicas.share_effects()
    clones, keys, ledger = [plain_ws, clone(replica_url), clone(replica_url)], 8, tmp_path / "done"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    racers = [
        subprocess.Popen(
            [sys.executable, "-c", RACER, ws.path, ws.store, ledger, f"{keys}"], **pipes
        )
        for ws in clones
    ]
    try:
        for _ in range(keys):
            assert [racer.stdout.readline() for racer in racers] == ["ready\n"] * 3
            for racer in racers:
                racer.stdin.write("go\n")
            (winner,) = {racer.stdout.readline().strip() for racer in racers}
            assert winner in [ws.id for ws in clones]
    finally:
        for racer in racers:
            racer.kill()
            racer.communicate()
    assert Counter(ledger.read_text().split()) == {f"key-{n}": 1 for n in range(keys)}
    assert all(ws.fsck().ok for ws in clones)


def test_of_two_clones_that_both_saw_a_key_free_one_acts(
    plain_ws, replica_url, add_replica, clone, no_fuse, monkeypatch
):
    add_replica(plain_ws, replica_url)
    plain_ws.replicas.share_effects()
    other, take = clone(replica_url), SpentKey.take

    def overtaken(*arguments):
        monkeypatch.setattr(SpentKey, "take", take)
        other.effects.once("pay", lambda: "theirs")
        return take(*arguments)

    monkeypatch.setattr(SpentKey, "take", overtaken)
    assert plain_ws.effects.once("pay", never) == "theirs"


def test_a_failed_key_is_free_for_another_clone(pair):
    one, two = pair
    with pytest.raises(cowfs.NotSent):
        one.effects.once("pay", not_sent)
    assert two.effects.once("pay", lambda: "paid") == "paid"
    assert one.effects.once("pay", never) == "paid"
    assert two.id in one.effects.show("pay").note


def test_a_key_is_bound_to_its_request_everywhere(pair):
    one, two = pair
    one.effects.once("pay", lambda: "paid", request=10)
    with pytest.raises(cowfs.Refused, match="another request"):
        two.effects.once("pay", never, request=20)
    assert two.effects.once("pay", never, request=10) == "paid"


def test_a_clone_waits_for_the_one_that_is_acting(pair):
    (one, two), replies = pair, []
    one.effects.prepare("pay")
    waiter = threading.Thread(target=lambda: replies.append(two.effects.once("pay", never)))
    waiter.start()
    eventually(lambda: (effect := two.effects.get("pay")) and effect.state == "unknown")
    one.effects.confirm("pay", "paid")
    waiter.join()
    assert replies == ["paid"]


@pytest.mark.parametrize("verdict", ["check", "confirm", "fail"])
def test_a_dead_clones_key_stays_taken_until_someone_knows(pair, verdict):
    one, two = pair
    assert subprocess.run([sys.executable, "-c", DYING, one.path, one.store]).returncode == 9
    for check in None, lambda: False:
        with pytest.raises(cowfs.Unsettled, match=one.id):
            two.effects.once("pay", never, check=check, wait="0s")
    if verdict == "check":
        assert two.effects.once("pay", never, check=lambda: "paid", wait="0s") == "paid"
    elif verdict == "confirm":
        two.effects.confirm("pay", "paid")
    else:
        two.effects.fail("pay")
        two.effects.once("pay", lambda: "paid")
    assert one.effects.once("pay", never) == "paid"


def test_a_clone_does_not_take_over_an_effect_that_was_in_flight(pair, folder_url, clone):
    one, _ = pair
    one.effects.prepare("pay", ttl="1s")
    one.replicas.push()
    late = clone(folder_url, workspace=one.id)
    eventually(lambda: late.effects.show("pay").state == "unknown")
    with pytest.raises(cowfs.Unsettled, match=one.id):
        late.effects.once("pay", never, check=lambda: False, wait="0s")
    one.effects.confirm("pay", "paid")
    assert late.effects.check("pay").state == "confirmed"


def test_without_the_replica_an_effect_is_refused_and_its_outcome_follows_later(pair, folder_url):
    one, two = pair
    one.effects.once("first", lambda: os.rename(folder_url, f"{folder_url}.away") or "done")
    with pytest.raises(cowfs.Refused, match="cannot be used"):
        one.effects.once("second", never)
    assert one.effects.once("first", never) == "done"
    os.rename(f"{folder_url}.away", folder_url)
    with pytest.raises(cowfs.Unsettled):
        two.effects.prepare("first")
    one.replicas.push()
    assert two.effects.once("first", never) == "done"
    assert two.effects.once("second", lambda: "done") == "done"


def test_a_claim_whose_answer_was_lost_does_not_block_its_key(pair, monkeypatch):
    (one, two), take = pair, SpentKey.take

    def unanswered(*arguments):
        take(*arguments)
        raise Unreachable("The server did not answer.")

    with monkeypatch.context() as patch, pytest.raises(cowfs.Refused):
        patch.setattr(SpentKey, "take", unanswered)
        one.effects.once("pay", never)
    assert two.effects.once("pay", lambda: "paid") == "paid"


@pytest.mark.parametrize("slow", ["the one that heard of the failure", "the other"])
def test_two_waiters_do_not_take_one_attempts_failure_for_the_next(pair, monkeypatch, slow):
    (one, two), word = pair, Claims._word
    one.effects.prepare("pay")
    with pytest.raises(cowfs.Unsettled):
        two.effects.prepare("pay")
    one.effects.fail("pay")

    def overtaken(*arguments):
        monkeypatch.setattr(Claims, "_word", word)
        heard = word(*arguments)
        one.effects.prepare("pay")
        claims, body, spent, _ = arguments
        late.append(lambda: word(claims, body, spent, spent.decisive()))
        if slow != "the other":
            late.pop()()
        return heard

    late = []
    monkeypatch.setattr(Claims, "_word", overtaken)
    assert two.effects.check("pay").state == "failed"
    for finish in late:
        finish()
    two.replicas.push()
    with pytest.raises(cowfs.Unsettled, match=one.id):
        two.effects.once("pay", never, wait="0s")


def test_a_late_answer_outranks_a_failure(pair):
    one, two = pair
    one.effects.prepare("pay")
    one.effects.fail("pay")
    one.effects.confirm("pay", "paid")
    assert two.effects.once("pay", never) == "paid"


def test_keys_spent_before_the_sharing_count(plain_ws, folder_url, add_replica, clone, caplog):
    add_replica(plain_ws, folder_url)
    plain_ws.replicas.push()
    early = clone(folder_url)
    plain_ws.effects.once("pay", lambda: "paid")
    plain_ws.replicas.share_effects()
    early.pull()
    assert "cowfs effect share" in caplog.text
    early.replicas.share_effects()
    early.effects.acknowledge()
    assert early.effects.once("pay", never) == "paid"


def test_another_workspace_has_its_own_keys(pair, folder_url, add_replica, tmp_path):
    (tmp_path / "other").mkdir()
    other = cowfs.Workspace.init(tmp_path / "other")
    add_replica(other, folder_url)
    other.replicas.share_effects()
    assert [ws.effects.once("pay", lambda ws=ws: ws.id) for ws in (pair[0], other)] == [
        pair[0].id,
        other.id,
    ]


def test_a_prune_erases_an_erased_reply_and_the_key_stays_spent(pair, folder_url):
    one, two = pair
    one.effects.once("pay", lambda: "secret")
    one.effects.erase("pay")
    one.replicas.prune()
    assert not list(Path(folder_url).glob("effects/*/*/reply"))
    with pytest.raises(cowfs.NotFound, match="already happened"):
        two.effects.once("pay", never)


@pytest.mark.parametrize("leaf", ["1.claim", "1.confirmed", "reply"])
def test_a_damaged_record_refuses_the_effect(pair, folder_url, spoil, leaf):
    one, two = pair
    one.effects.once("pay", lambda: "paid")
    spoil(next(Path(folder_url).glob(f"effects/*/*/{leaf}")))
    with pytest.raises(cowfs.Refused, match="altered"):
        two.effects.once("pay", never)


def test_a_malformed_claim_refuses_the_effect(pair, folder_url):
    one, two = pair
    one.effects.once("pay", lambda: "paid")
    (claim,) = Path(folder_url).glob("effects/*/*/1.claim")
    claim.unlink()
    vault = replicas(Store.open(one.store), one.id)[0].link.open(one.store)
    vault.put(str(claim.relative_to(folder_url)), b"\x91\x01")
    with pytest.raises(cowfs.Refused, match="altered"):
        two.effects.once("pay", never)


def test_the_commands(pair):
    one, two = pair
    run = "effect", "run", "--key", "k", "--", "sh", "-c", "pwd"
    assert cli_json("effect", "share", cwd=one.path) == {"replica": "backup"}
    assert cli(*run, cwd=one.path).stdout == f"{one.path}\n"
    assert cli("--store", two.store, *run, cwd=two.path).stdout == f"{one.path}\n"
    one.replicas.remove()
    assert "--off" in cli("effect", "prepare", "new", cwd=one.path, status=3).stderr
    cli("effect", "share", "--off", cwd=one.path)
    assert one.effects.once("new", lambda: 1) == 1
