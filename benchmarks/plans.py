"""Time to decide a plan with 128 outcomes. The paper's checker takes 53 ms."""

import json
import statistics
import time

from cowfs.effects.exact import parse_plan, set_plan

CHOICES = 7  # 2**7 outcomes.
ROUNDS = 21


def plan_text(combinator: str) -> str:
    """An approval, then seven two-way choices that each need it and may be made once."""
    stages = [f"stage{n}" for n in range(CHOICES)]
    actions = {"approve": {"key": "approve"}}
    for stage in stages:
        actions |= {stage + side: {"key": stage + side, "label": stage} for side in "ab"}
    choices = [{"choice": [stage + "a", stage + "b"]} for stage in stages]
    policy = {"max": dict.fromkeys(stages, 1), "needs": {stage: ["approve"] for stage in stages}}
    plan = {"seq": ["approve", {combinator: choices}]}
    return json.dumps({"version": 1, "plan": plan, "actions": actions, "policy": policy})


def median_seconds(text: str) -> float:
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        set_plan(parse_plan(text), "main").require()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure() -> float:
    """Median seconds to parse and decide, for the slower of ordered and unordered choices."""
    return max(median_seconds(plan_text(combinator)) for combinator in ("seq", "par"))


if __name__ == "__main__":
    print(f"{measure() * 1000:.1f} ms to decide a plan with {2**CHOICES} outcomes")
