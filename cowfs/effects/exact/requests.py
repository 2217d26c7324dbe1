"""What may be asked of the checker. A request names objects and a rule, never a result."""

from msgspec import Struct

from cowfs.effects.exact.record import Plan


class Waiver(Struct, frozen=True):
    """The owner's consent to one removal from one version of the record."""

    owner: str
    digest: str


class _Request(Struct, frozen=True, tag_field="form", tag=True, forbid_unknown_fields=True):
    pass


class Extend(_Request, frozen=True):
    """`plan extend`. `spent` is the (key, request digest) of earlier effects, oldest first."""

    branch: str
    plan: Plan
    spent: tuple[tuple[str, str], ...] = ()


class ForkParallel(_Request, frozen=True):
    """`fork`: both `branch` and `new` must finish."""

    branch: str
    new: str
    rule: str = ""


class ForkChoice(_Request, frozen=True):
    """`fork --group`: `new` is a rival of `branch`, starting from `checkpoint` if one is given."""

    branch: str
    new: str
    group: str
    rule: str = ""
    checkpoint: str = ""


class RestoreLive(_Request, frozen=True):
    """`fork --from`: `new` resumes the checkpoint while `branch` goes on."""

    branch: str
    new: str
    checkpoint: str
    rule: str = ""


class RestoreReplace(_Request, frozen=True):
    """`rollback`: `branch` gives up its remaining work for the checkpoint's."""

    branch: str
    checkpoint: str
    rule: str = ""
    waiver: Waiver | None = None


class MergeJoin(_Request, frozen=True):
    """`merge`: `branch` takes over the remaining work of `source`, which leaves the plan."""

    branch: str
    source: str
    rule: str = ""


class MergeSelect(_Request, frozen=True):
    """`pick`: `branch` carries on as `winner`, and the whole group leaves the plan."""

    branch: str
    winner: str
    rule: str = ""
    waiver: Waiver | None = None


class DeleteBranch(_Request, frozen=True):
    """`branch delete`."""

    branch: str
    waiver: Waiver | None = None


Removal = RestoreReplace | MergeSelect | DeleteBranch
Request = Extend | ForkParallel | ForkChoice | RestoreLive | MergeJoin | Removal
