"""Anima Nodes, as ComfyUI loads it."""

WEB_DIRECTORY = "./nodes/web"


def comfy_entrypoint() -> object:
    from .nodes import AnimaExtension

    return AnimaExtension()
