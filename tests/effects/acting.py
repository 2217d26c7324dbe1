"""What the tests of effects share."""

import pytest


def never():
    pytest.fail("the action ran")


def step(ws, name):
    (ws.path / name).write_text(name)
    return ws.checkpoint(name)


def left(outcome):
    return [effect.key for effect in outcome.effects]


def states(ws):
    return [effect.state for effect in ws.effects.list()]
