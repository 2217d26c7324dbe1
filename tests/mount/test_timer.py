"""The timer saves every change, however it falls among the mount's other duties."""

import time


def test_a_change_just_after_a_checkpoint_is_saved_by_the_timer(ws):
    ws.config.set("timer.interval", "1s")
    (ws.path / "a").write_text("one")
    ws.resolve(ws.checkpoint())
    time.sleep(0.5)  # The upkeep is idle again, and the log's first sync is still to come.
    (ws.path / "b").write_text("two")
    time.sleep(3)  # Any request would wake it.
    assert ws.log()[0].kind == "auto"
