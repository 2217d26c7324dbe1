"""Trying modes and ACLs as other users."""

import subprocess

USER, OTHER = 60_001, 60_002


def succeeds(user, script, folder, groups=()):
    """Paths must be relative, as the scratch folder is private."""
    identity = {"user": user, "group": user, "extra_groups": groups}
    return subprocess.run(["sh", "-ec", script], cwd=folder, timeout=30, **identity).returncode == 0


def mode_of(path):
    return path.stat().st_mode & 0o7777
