"""Putting a command behind the proxy: by variables, and in a sandbox by its only listening port."""

import os
import socket
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from cowfs.client.branch import Branch
from cowfs.errors import Error, Invalid, how_to_add
from cowfs.gateway.requests import Origin
from cowfs.gateway.traffic import Traffic

if TYPE_CHECKING:
    from cowfs.gateway.proxy import Proxy

_PORT_INSIDE = 61080  # Above the ports that the kernel hands out by itself.
_BUNDLE_INSIDE = "/run/cowfs/authorities.pem"
_FOR_NODE = Path(__file__).with_name("node.cjs")

# A socket belongs to the network in which it was made, whoever holds it. So this runs first in the
# sandbox, and hands out the listener. A process that it leaves there makes further sockets, with
# which the proxy reaches the sandbox's own servers. No traffic is copied.
_HAND_OUT = """\
import _signal as s, _socket as k, posix, sys
line, bundle, port = k.socket(fileno=int(sys.argv[1])), int(sys.argv[2]), int(sys.argv[3])
def give(made):
    fd = made.fileno().to_bytes(4, sys.byteorder)
    line.sendmsg([b"."], [(k.SOL_SOCKET, k.SCM_RIGHTS, fd)]); made.close()
with open(bundle, "rb") as source, open(sys.argv[4], "wb") as copy: copy.write(source.read())
door = k.socket(); door.bind(("127.0.0.1", port)); door.listen(1024); give(door)
if not (child := posix.fork()):
    try:
        if not posix.fork():
            posix.setsid(); posix.chdir("/")
            posix.closerange(0, line.fileno()); posix.closerange(line.fileno() + 1, 1 << 16)
            while family := line.recv(1):
                try: give(k.socket(family[0]))
                except OSError: line.send(b".")
    finally: posix._exit(0)
posix.waitpid(child, 0); line.close()
for n in s.SIGPIPE, s.SIGXFSZ, *[s.SIGINT] * callable(s.getsignal(s.SIGINT)): s.signal(n, s.SIG_DFL)
with open("/proc/self/environ", "rb") as given: pairs = given.read().split(b"\\0")
posix.execve(sys.argv[5], sys.argv[5:], dict(p.split(b"=", 1) for p in pairs if p.find(b"=") > 0))
"""


class Launch(NamedTuple):
    words: list[str]
    env: Mapping[str, str] | None
    pass_fds: Sequence[int]


class Gateway:
    """That of one `run`. Whatever is wrong with it is found here, before the command starts."""

    def __init__(
        self,
        here: Branch,
        env: Mapping[str, str] | None,
        run: str | None = None,
        *,
        sandboxed: bool = False,
        root: bool = False,
    ) -> None:
        if root:
            raise Invalid("The gateway cannot serve --root.", hint="Use it with --sandbox instead.")
        if not find_spec("h11"):
            raise Error("The gateway needs the h11 package.", hint=how_to_add("gateway"))
        from cowfs.gateway.proxy import Proxy

        self._env, self._sandboxed = os.environ if env is None else env, sandboxed
        self._proxy = Proxy(here, self._env, run)

    @contextmanager
    def around(self, launch: Launch) -> Iterator[Launch]:
        """What to start instead. The proxy serves it during the block."""
        proxy, launch = self._proxy, launch._replace(env=self._env)
        if self._sandboxed:
            with _in_sandbox(proxy, launch) as inside:
                yield inside
            return
        with socket.create_server(("127.0.0.1", 0), backlog=1024) as door, proxy.serving(door):
            port, bundle = door.getsockname()[1], str(proxy.authority.bundle)
            yield launch._replace(env=_variables(proxy, self._env, port, bundle))

    def traffic(self) -> Traffic:
        return self._proxy.recorder.traffic()


def _variables(proxy: "Proxy", env: Mapping[str, str], port: int, bundle: str) -> dict[str, str]:
    url = f"http://{proxy.login}@127.0.0.1:{port}"
    proxies = dict.fromkeys(("http_proxy", "https_proxy", "all_proxy"), url) | {"no_proxy": ""}
    script = str(_FOR_NODE).replace("\\", "\\\\").replace('"', '\\"')
    return {
        **env,
        **proxies,
        **{name.upper(): value for name, value in proxies.items()},
        # These outrank a proxy in the program's own settings.
        **dict.fromkeys(("npm_config_proxy", "npm_config_https_proxy", "PIP_PROXY"), url),
        **dict.fromkeys(proxy.authority.variables, bundle),
        "NODE_USE_ENV_PROXY": "1",
        "NODE_OPTIONS": f'{env.get("NODE_OPTIONS", "")} --require "{script}"'.strip(),
    }


@contextmanager
def _in_sandbox(proxy: "Proxy", launch: Launch) -> Iterator[Launch]:
    ours, theirs = socket.socketpair()
    door, ended = _Door(ours), threading.Event()

    def serve() -> None:
        if listener := door.take():
            with listener, proxy.serving(listener, door.connect):
                ended.wait()

    with ours, theirs, open(proxy.authority.bundle, "rb") as bundle:
        python = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
        descriptors = theirs.fileno(), bundle.fileno()
        words = [python, "-ISXutf8", "-c", _HAND_OUT, *map(str, (*descriptors, _PORT_INSIDE))]
        words += [_BUNDLE_INSIDE, "/bin/sh", "-c", 'exec "$@"', "cowfs", *launch.words]
        env = _variables(proxy, launch.env or {}, _PORT_INSIDE, _BUNDLE_INSIDE)
        server = threading.Thread(target=serve, daemon=True)
        server.start()
        try:
            yield Launch(words, env, [*launch.pass_fds, *descriptors])
        finally:
            ended.set()
            ours.shutdown(socket.SHUT_RDWR)
            server.join()


class _Door:
    """Where the sandbox's sockets come out."""

    def __init__(self, line: socket.socket) -> None:
        self._line, self._lock = line, threading.Lock()

    def take(self) -> socket.socket | None:
        descriptors = socket.recv_fds(self._line, 1, 1)[1]
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        return socket.socket(fileno=descriptors[0]) if descriptors else None

    def connect(self, origin: Origin) -> socket.socket | None:
        hosts = ["127.0.0.1", "::1"] if origin.host.endswith("localhost") else [origin.host]
        for host in hosts if origin.port != _PORT_INSIDE else ():
            with suppress(OSError), ExitStack() as stack:
                with self._lock:
                    self._line.settimeout(5)
                    self._line.send(bytes([socket.AF_INET6 if ":" in host else socket.AF_INET]))
                    made = self.take()
                if made:
                    stack.enter_context(made).settimeout(5)
                    made.connect((host, origin.port))
                    stack.pop_all()
                    return made
        return None
