"""A copy-on-write filesystem for AI agents' workspaces.

    ws = cowfs.Workspace.mount("project")
    before = ws.checkpoint("before-upgrade")
    ws.rollback(before)

Only the names in `__all__` and the documented submodules are public.
"""

# Nothing is imported here, not even `typing`: a hook must start about as fast as Python does.
TYPE_CHECKING = False
__version__ = "0.2.0"

if TYPE_CHECKING:
    from cowfs._public import *  # noqa: F403
else:

    def __getattr__(name):
        # `from cowfs import rows` asks here first, and must not load the whole API.
        import importlib.util

        if name.startswith("_") and name != "__all__":
            raise AttributeError(name)
        if name.islower() and importlib.util.find_spec(f"cowfs.{name}"):
            return importlib.import_module(f"cowfs.{name}")
        public = importlib.import_module("cowfs._public")
        if name != "__all__" and name not in public.__all__:
            raise AttributeError(f"module 'cowfs' has no attribute {name!r}")
        return globals().setdefault(name, getattr(public, name))

    def __dir__():
        return __getattr__("__all__")
