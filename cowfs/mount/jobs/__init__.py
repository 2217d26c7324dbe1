"""Background duties of a mount. Each module here has `start(mount: Mount) -> None`.

`start` must return quickly. Heavy work belongs in a process: see `Companion.spawn`.
"""
