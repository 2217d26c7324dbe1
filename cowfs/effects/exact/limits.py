"""How large a plan may be, and the refusal for one that is larger."""

from cowfs.errors import Refused

PLAN_BYTES = 256 * 1024
NESTING = 32
OUTCOMES = 128
CALLS = 64  # In one outcome.
STATES = 100_000
PAIRS = 50_000
PAIR_CALLS = 8 * PAIRS  # Long runs reach this before they reach PAIRS.
CERTIFICATE_BYTES = 64 * 1024 * 1024

_SIMPLIFY = (
    "Use fewer choices and parallel steps, merge or pick open forks, "
    "or add later stages with `cowfs plan extend`."
)


class TooLarge(Refused):
    """A limit was reached. Nothing has changed, and nothing was shown to be unsafe."""

    def __init__(self, message: str, hint: str = _SIMPLIFY) -> None:
        super().__init__(message, hint)
