"""POSIX ACLs are stored, enforced, inherited and kept in step with the mode."""

import errno
import os

import pytest

import cowfs
from permissions import OTHER, USER, mode_of, succeeds
from support import picture, sh


def acl_of(path):
    return " ".join(sh(f"getfacl -cnE {path.name}", path.parent).stdout.split())


def test_the_mode_and_the_mask_follow_each_other(folder, not_portable):
    file = folder / "f"
    sh(f"touch f; chmod 640 f; setfacl -m u:{USER}:rwx f", folder)
    assert mode_of(file) == 0o670
    file.chmod(0o514)
    assert acl_of(file) == f"user::r-x user:{USER}:rwx group::r-- mask::--x other::r--"
    sh("setfacl -b f", folder)
    assert mode_of(file) == 0o504 and "system.posix_acl_access" not in os.listxattr(file)


def test_an_acl_that_a_mode_can_say_is_only_a_mode(folder, not_portable):
    sh("touch f; chmod 4600 f; setfacl --set u::rwx,g::rx,o::x f; setfacl -k .", folder)
    assert mode_of(folder / "f") == 0o4751
    assert "system.posix_acl_access" not in os.listxattr(folder / "f")
    os.removexattr(folder, "system.posix_acl_default")


def test_a_default_acl_takes_the_place_of_the_umask(folder, not_portable):
    sh(
        f"""umask 077; touch before; mkdir closed; mkfifo pipe
        setfacl -d --set u::rwx,u:{USER}:rwx,g::rx,m::rwx,o::r .
        touch f; mkdir -p d/e; ln -s f link""",
        folder,
    )
    assert [mode_of(folder / name) for name in ("before", "closed", "pipe")] == [
        0o600,
        0o700,
        0o600,
    ]
    assert acl_of(folder / "f") == f"user::rw- user:{USER}:rwx group::r-x mask::rw- other::r--"
    entries = f"user::rwx user:{USER}:rwx group::r-x mask::rwx other::r--".split()
    assert acl_of(folder / "d/e").split() == entries + [f"default:{each}" for each in entries]
    assert (folder / "link").lstat().st_mode & 0o777 == 0o777


def test_cp_keeps_acls(folder, not_portable, tmp_path):
    sh(f"mkdir d; touch d/f; setfacl -m u:{USER}:r d/f; setfacl -dm g:{OTHER}:rx d", tmp_path)
    sh(f"cp -a {tmp_path}/d .", folder)
    assert picture(folder / "d") == picture(tmp_path / "d")


def test_the_kernel_enforces_them(folder, not_portable, as_root):
    sh(f"chmod 755 .; echo 1 >f; chmod 644 f; setfacl -m u:{USER}:rw,u:{OTHER}:- f", folder)
    assert succeeds(USER, "echo 2 >>f", folder) and not succeeds(OTHER, "cat f", folder)
    sh("chmod g-w f", folder)
    assert succeeds(USER, "cat f", folder) and not succeeds(USER, "echo 3 >>f", folder)


@pytest.mark.parametrize(("groups", "mode"), [([], 0o775), ([OTHER], 0o2775)])
def test_only_a_member_of_the_group_keeps_setgid(folder, not_portable, as_root, groups, mode):
    sh(f"chmod 755 .; mkdir d; chown {USER}:{OTHER} d; chmod 2755 d", folder)
    assert succeeds(USER, "setfacl -m u:1:rwx d", folder, groups)
    assert mode_of(folder / "d") == mode


def test_a_rollback_brings_back_acls_and_their_force(project, as_root):
    ws = cowfs.Workspace.mount(project, allow_other=True)
    sh(f"chmod 755 .; setfacl -dm u:{USER}:- .; echo 1 >f; chmod 644 f", project)
    before, wanted = ws.checkpoint(), picture(project)
    sh(f"setfacl -m u:{USER}:r f; setfacl -k .", project)
    assert succeeds(USER, "cat f", project)
    ws.rollback(before)
    assert picture(project) == wanted and not succeeds(USER, "cat f", project)


def test_the_portable_driver_refuses_what_it_could_not_enforce(portable_ws, project):
    assert sh(f"setfacl -m u:{USER}:r .", project, check=False).returncode
    with pytest.raises(OSError) as caught:
        os.getxattr(project, "system.posix_acl_access")
    assert caught.value.errno in (errno.ENODATA, errno.EOPNOTSUPP)
