"""Run by the host's Python, in its folder: loads the pack as ComfyUI does, and says what that took."""

import asyncio
import importlib.metadata
import json
import logging
import sys
import time


def main(pack, base):
    sys.argv[1:], sys.path[0] = ["--cpu", "--base-directory", base], "."
    import comfy.options

    comfy.options.enable_args_parsing()
    importlib.import_module("utils.install_util")  # before the host's nodes put another `utils` on the path
    host, server = importlib.import_module("nodes"), importlib.import_module("server")
    loop = asyncio.new_event_loop()
    server.PromptServer(loop)
    loop.run_until_complete(host.init_builtin_extra_nodes())
    lines = []
    logging.getLogger().addFilter(lambda record: lines.append(record.getMessage()) if record.levelno > 20 else None)

    def load():
        modules, nodes, started = set(sys.modules), set(host.NODE_CLASS_MAPPINGS), time.perf_counter()
        del lines[:]
        return {
            "loaded": loop.run_until_complete(host.load_custom_node(pack)),
            "seconds": time.perf_counter() - started,
            "nodes": sorted(set(host.NODE_CLASS_MAPPINGS) - nodes),
            "packages": sorted({name.split(".")[0] for name in sys.modules} - modules - sys.stdlib_module_names),
            "lines": list(lines),
        }

    first = load()
    for name in first["nodes"]:
        del host.NODE_CLASS_MAPPINGS[name]
    age = next(module for name, module in sys.modules.items() if name.endswith("nodes.host.age"))
    faults = [fault for feature in age.FEATURES for fault in feature.faults]
    age.ESSENTIALS = age.Feature(age.ESSENTIALS.title, {"comfy.model_base": "SomethingNewer"})
    age.is_unusable.cache_clear()
    versions = {one.name.lower().replace("_", "-"): one.version for one in importlib.metadata.distributions()}
    print(json.dumps({"first": first, "needing_more": load(), "versions": versions, "faults": faults}))


if __name__ == "__main__":
    main(*sys.argv[1:])
