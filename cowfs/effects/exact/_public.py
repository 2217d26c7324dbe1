"""The names that the package offers. It loads them on first use."""

from cowfs.effects.exact.answers import BadProof, BranchSummary, CheckedProof, PlanSummary
from cowfs.effects.exact.calls import call, permitted
from cowfs.effects.exact.derive import waived
from cowfs.effects.exact.edits import certify, checkpoint, edit, set_plan
from cowfs.effects.exact.limits import TooLarge
from cowfs.effects.exact.planfile import parse_plan
from cowfs.effects.exact.record import Action, Plan, Record, digest_of
from cowfs.effects.exact.requests import (
    DeleteBranch,
    Extend,
    ForkChoice,
    ForkParallel,
    MergeJoin,
    MergeSelect,
    Request,
    RestoreLive,
    RestoreReplace,
)
from cowfs.effects.exact.summary import covers, summarize
from cowfs.effects.exact.verdict import Verdict
from cowfs.effects.exact.verifier import verify
from cowfs.effects.exact.workflow import leaf_of

__all__ = [
    "Action",
    "BadProof",
    "BranchSummary",
    "CheckedProof",
    "DeleteBranch",
    "Extend",
    "ForkChoice",
    "ForkParallel",
    "MergeJoin",
    "MergeSelect",
    "Plan",
    "PlanSummary",
    "Record",
    "Request",
    "RestoreLive",
    "RestoreReplace",
    "TooLarge",
    "Verdict",
    "call",
    "certify",
    "checkpoint",
    "covers",
    "digest_of",
    "edit",
    "leaf_of",
    "parse_plan",
    "permitted",
    "set_plan",
    "summarize",
    "verify",
    "waived",
]
