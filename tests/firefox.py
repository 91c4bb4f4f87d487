"""Firefox over WebDriver BiDi, which it speaks by itself. Playwright drives only its own build."""

import contextlib
import itertools
import json
import re
import subprocess

import websocket

KEYS = {"Enter": "\ue007", "Escape": "\ue00c", "ArrowDown": "\ue015"}
# It looks up no host, and starts fewer processes.
_QUIET = {"network.dns.disabled": True, "network.captive-portal-service.enabled": False, "fission.autostart": False}


class Firefox:
    def __init__(self, socket):
        self._socket, self._numbers = socket, itertools.count()
        self._send("session.new", capabilities={})
        self._context = self._send("browsingContext.getTree")["contexts"][0]["context"]
        self._send("browsingContext.setViewport", context=self._context, viewport={"width": 1280, "height": 720})

    def _send(self, method, **params):
        number = next(self._numbers)
        self._socket.send(json.dumps({"id": number, "method": method, "params": params}))
        while (reply := json.loads(self._socket.recv())).get("id") != number:
            pass
        assert reply["type"] == "success", reply
        return reply["result"]

    def goto(self, url):
        self._send("browsingContext.navigate", context=self._context, url=url, wait="complete")

    def evaluate(self, expression):
        """Its first value that is true, within ten seconds."""
        code = f"""(async () => {{
            for (let i = 0; i < 200 && !({expression}); i++) await new Promise((done) => setTimeout(done, 50));
            return JSON.stringify({expression});
        }})()"""
        found = self._send("script.evaluate", expression=code, target={"context": self._context}, awaitPromise=True)
        assert found["type"] == "success", found
        return json.loads(found["result"].get("value", "null"))

    def texts(self, selector):
        return self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map((node) => node.textContent)")

    def _act(self, kind, actions):
        self._send(
            "input.performActions", context=self._context, actions=[{"type": kind, "id": kind, "actions": actions}]
        )

    def press(self, *keys):
        self._act("key", [{"type": way, "value": KEYS.get(key, key)} for key in keys for way in ("keyDown", "keyUp")])

    def click(self, selector, text):
        has_text = f"(node) => node.textContent.includes({json.dumps(text)})"
        found = f"[...document.querySelectorAll({json.dumps(selector)})].find({has_text})"
        box = self.evaluate(f"{found}?.getBoundingClientRect()")
        move = {"type": "pointerMove", "x": int(box["x"] + box["width"] / 2), "y": int(box["y"] + box["height"] / 2)}
        self._act("pointer", [move, {"type": "pointerDown", "button": 0}, {"type": "pointerUp", "button": 0}])


@contextlib.contextmanager
def firefox(path, profile):
    (profile / "user.js").write_text("".join(f'user_pref("{key}", {json.dumps(on)});\n' for key, on in _QUIET.items()))
    command = [path, "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port", "0"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(found[0] for line in process.stderr if (found := re.search(r"ws://\S+", line)))
            socket = websocket.create_connection(f"{address}/session", 60, suppress_origin=True, http_no_proxy=["*"])
            with contextlib.closing(socket):
                yield Firefox(socket)
        finally:
            process.kill()
