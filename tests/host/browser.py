"""ComfyUI's own page in a real Chromium, which can reach nothing but the host."""

import json
import os
import shutil

from .graphs import SAVED, SEPARATE_NODES

CHROMIUM = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
FLAGS = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-gpu"]
QUIET = {
    "Comfy.TutorialCompleted": True,
    "Comfy.Minimap.Visible": False,
    "Comfy.RightSidePanel.IsOpen": False,
    "LiteGraph.Canvas.MaximumFps": 10,  # the canvas is drawn without a GPU
}
_NODE = "app.graph.nodes.find((node) => node.type === kind || node.title === kind)"


class Canvas:
    def __init__(self, browser, host, size=(1400, 900), **settings):
        self.host, self.errors, self.requests = host, [], []
        usual = {"Comfy.VueNodes.Enabled": False, "Comfy.ColorPalette": "dark", "Comfy.Locale": "en"}
        host.call("/settings", QUIET | usual | settings)
        self.context = browser.new_context(viewport={"width": size[0], "height": size[1]})
        self.page = self.context.new_page()
        self.page.set_default_timeout(120_000)
        self.page.on("pageerror", lambda error: self.errors.append(error.stack))
        self.page.on(
            "console", lambda line: line.type == "error" and self.errors.append(f"{line.text} {line.location}")
        )
        self.page.on("request", lambda request: self.requests.append(request.url))
        self.page.on("dialog", lambda dialog: dialog.accept())
        self.page.goto(host.url)
        self._wait()
        self.panel = self.page.locator(".anima-panel")

    def _wait(self):
        self.page.wait_for_function(
            "window.app?.extensionManager?.workflow.activeWorkflow && !app.extensionManager.spinner"
        )

    @property
    def our_errors(self):
        return [error for error in self.errors if "anima-nodes" in error and "Failed to load resource" not in error]

    def reload(self):
        self.page.reload()
        self._wait()

    def open(self, template):
        """As the Templates dialog does."""
        if template == SEPARATE_NODES:
            return self.load(json.loads((SAVED / f"{template}.json").read_bytes()), template)
        self.load(self.host.call(f"/api/workflow_templates/anima-nodes/{template}.json"), template)

    def load(self, workflow, name="workflow"):
        self.page.evaluate("([workflow, name]) => app.loadGraphData(workflow, true, true, name)", [workflow, name])
        self.settle()

    def settle(self):
        self.page.evaluate("async () => { for (const _ of 'abc') await new Promise(requestAnimationFrame); }")
        self.page.evaluate("app.canvas.draw(true, true)")  # widgets have their places only once they are drawn

    def with_node(self, kind, script, value=None):
        """`kind` is a node's type or title. The script sees `node` and `value`."""
        return self.page.evaluate(f"([kind, value]) => {{ const node = {_NODE}; return {script}; }}", [kind, value])

    def set(self, kind, **values):
        self.with_node(kind, "node.widgets.forEach((w) => w.name in value && (w.value = value[w.name]))", values)

    def get(self, kind, widget):
        return self.with_node(kind, "node.widgets.find((w) => w.name === value).value", widget)

    def look_at(self, kind, scale=1):
        script = "(app.canvas.ds.scale = value, app.canvas.centerOnNode(node), app.canvas.setDirty(true, true))"
        self.with_node(kind, script, scale)
        self.settle()

    def change_and_undo(self, kind):
        """The page makes all nodes anew for that."""
        track = "app.extensionManager.workflow.activeWorkflow.changeTracker.checkState()"
        self.with_node(kind, f"({track}, node.pos = [node.pos[0] + 10, node.pos[1]], {track}, node.isOld = true)")
        self.page.evaluate("app.extensionManager.command.execute('Comfy.Undo')")
        self.page.wait_for_function("!app.graph.nodes.some((node) => node.isOld)")
        self.settle()

    def prompt(self):
        return self.page.evaluate("app.graphToPrompt().then(({ output }) => output)")

    def run(self):
        self.page.get_by_test_id("queue-button").click()

    def press(self, label):
        self.panel.get_by_role("button", name=label).click()

    def toast(self, text):
        return self.page.locator(".p-toast-message, [data-testid=toast]").filter(has_text=text)

    def wait_for_state(self, state):
        self.page.locator(f".anima-panel[data-state={state}]").wait_for()

    def wait_for_step(self, least):
        shown = "document.querySelector('.anima-facts')?.textContent.replaceAll(',', '').match(/[0-9]+/)"
        self.page.wait_for_function(f"(least) => {shown} >= least", arg=least, polling=100)

    @property
    def step(self):
        return int(self.panel.locator(".anima-facts").inner_text().split()[1].replace(",", ""))

    def points(self, curve):
        return len(self.panel.locator(f"polyline.anima-{curve}").get_attribute("points").split())

    def point_in(self, kind, widget=None):
        """Where a widget is on the screen, or else the node's title."""
        y = "(value ? node.widgets.find((w) => w.name === value).y + 10 : -15)"
        return self.with_node(
            kind, f"app.canvasPosToClientPos([node.pos[0] + node.size[0] / 2, node.pos[1] + {y}])", widget
        )

    def type_into(self, kind, widget, text, vue):
        if vue:
            field = self.page.get_by_label(widget, exact=True).locator("input")
        else:
            self.page.mouse.click(*self.point_in(kind, widget))
            field = self.page.locator(".graphdialog input")
        field.fill(text)
        field.press("Enter")

    def drop(self, point, *paths):
        """Files and folders from the disk, as from a file manager."""
        is_veiled = "([x, y]) => document.elementFromPoint(x, y).style.position === 'fixed'"
        self.page.wait_for_function(f"(point) => !({is_veiled})(point)", arg=point)  # the host's loading screen fades
        session = self.context.new_cdp_session(self.page)
        data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
        for event in ("dragEnter", "dragOver", "dragOver", "drop"):
            session.send("Input.dispatchDragEvent", {"type": event, "x": point[0], "y": point[1], "data": data})
