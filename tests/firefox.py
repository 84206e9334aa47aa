"""An ordinary Firefox, driven through WebDriver BiDi. Playwright needs a build of its own.

`Page` has the few methods of Playwright's that the report's tests use.
"""

import contextlib
import itertools
import json
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

from websockets.sync.client import connect

_KEYS = {"Home": "\ue011", "ArrowRight": "\ue014"}
_ANNOUNCEMENT = "WebDriver BiDi listening on "
_PATIENCE = 120


class Session:
    def __init__(self, socket):
        self._socket, self._ids, self.events = socket, itertools.count(), []

    def send(self, method, **params):
        self._socket.send(json.dumps({"id": (asked := next(self._ids)), "method": method, "params": params}))
        while (message := json.loads(self._socket.recv(_PATIENCE))).get("id") != asked:
            self.events.append(message)
        assert message["type"] == "success", message
        return message["result"]

    @contextlib.contextmanager
    def visiting(self, address, errors, requests):
        """The page at `address`. Its errors and the addresses that it asks for are added to the two lists."""
        page = Page(self, self.send("browsingContext.create", type="tab")["context"])
        self.send("session.subscribe", events=["log.entryAdded", "network.beforeRequestSent"], contexts=[page.context])
        page.set_viewport_size({"width": 1280, "height": 800})
        self.events.clear()
        self.send("browsingContext.navigate", context=page.context, url=address, wait="complete")
        try:
            yield page
        finally:
            self.send("browsingContext.close", context=page.context)
        seen = [event["params"] for event in self.events]
        errors += [entry["text"] for entry in seen if entry.get("level") == "error"]
        requests += [entry["request"]["url"] for entry in seen if "request" in entry]


class Page:
    def __init__(self, session, context):
        self._session, self.context = session, context
        self.keyboard, self.mouse = SimpleNamespace(press=self._press), SimpleNamespace(click=self._click)

    @property
    def frames(self):
        (tree,) = self._session.send("browsingContext.getTree", root=self.context)["contexts"]
        return [self, *(Page(self._session, child["context"]) for child in tree["children"])]

    def evaluate(self, function):
        expression = f"Promise.resolve(({function})()).then(value => JSON.stringify(value ?? null))"
        target = {"context": self.context}
        outcome = self._session.send("script.evaluate", expression=expression, target=target, awaitPromise=True)
        assert outcome["type"] == "success", outcome
        return json.loads(outcome["result"]["value"])

    def set_viewport_size(self, size):
        self._session.send("browsingContext.setViewport", context=self.context, viewport=size)

    def _act(self, device, *actions):
        source = {"type": device, "id": device, "actions": actions}
        self._session.send("input.performActions", context=self.context, actions=[source])

    def _press(self, key):
        self._act("key", *({"type": step, "value": _KEYS[key]} for step in ("keyDown", "keyUp")))

    def _click(self, x, y):
        press = ({"type": step, "button": 0} for step in ("pointerDown", "pointerUp"))
        self._act("pointer", {"type": "pointerMove", "x": round(x), "y": round(y)}, *press)


@contextlib.contextmanager
def launched(executable):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        Path(profile, "user.js").write_text('user_pref("network.dns.disabled", true);\n')
        command = [executable, "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port=0"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
            try:
                address = next(line for line in process.stderr if _ANNOUNCEMENT in line).split()[-1]
                with connect(f"{address}/session", max_size=None, proxy=None, ping_interval=None) as socket:
                    session = Session(socket)
                    session.send("session.new", capabilities={})
                    yield session
            finally:
                process.terminate()
