"""What a run's record keeps of a canvas with subgraphs, reroutes and bypassed nodes."""

import json

import pytest

from anima_core.interop.comfyui.pruning import needed_canvas, needed_prompt

from .test_browser import TRAINER

pytestmark = [pytest.mark.host, pytest.mark.browser]
TANGLE = """(() => {
    const graph = app.graph;
    const add = (type, values = []) => {
        const added = graph.add(LiteGraph.createNode(type));
        values.forEach((text, index) => (added.widgets[index].value = text));
        return added;
    };
    const slot = (name) => node.findInputSlot(name);
    const source = node.getInputNode(slot("model"));
    const bypassed = add("LoraLoaderModelOnly", ["sk-bypassed"]);
    const reroute = add("Reroute");
    source.connect(0, bypassed, 0);
    bypassed.connect(0, reroute, 0);
    reroute.connect(0, node, slot("model"));
    bypassed.mode = 4;

    const memory = add("AnimaMemorySettings");
    memory.widgets.find((widget) => widget.name === "memory_limit_gb").value = 7;
    memory.connect(0, node, slot("memory"));
    const outside = add("PrimitiveString", ["sk-outside"]);
    const inside = add("StringConcatenate", ["", "sk-inside"]);
    outside.connect(0, inside, inside.findInputSlot("string_a"));
    const inner = graph.convertToSubgraph(new Set([memory, inside, add("PrimitiveString", ["sk-promoted"])])).node;
    graph.convertToSubgraph(new Set([inner]));
    graph.convertToSubgraph(new Set([add("PrimitiveString", ["sk-apart"])]));
    add("Note", ["sk-note"]);
})()"""


def test_the_recorded_canvas_opens_as_the_recorded_nodes_and_holds_no_others(canvas):
    page = canvas()
    page.open("demo")
    page.with_node(TRAINER, TANGLE)
    whole = page.page.evaluate("app.graphToPrompt()")
    assert all(f"sk-{place}" in json.dumps(whole) for place in "bypassed outside inside promoted apart note".split())
    trainer = next(key for key, node in whole["output"].items() if node["class_type"] == TRAINER)
    prompt = needed_prompt(whole["output"], trainer)
    workflow = needed_canvas(whole["workflow"], prompt)
    assert "sk-" not in json.dumps([prompt, workflow]) and any(key.count(":") == 2 for key in prompt)
    page.load(workflow, "recorded")
    assert page.prompt() == prompt
