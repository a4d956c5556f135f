"""Anima Nodes, as ComfyUI loads it."""

WEB_DIRECTORY = "./nodes/web"


def comfy_entrypoint() -> object:
    from .nodes.extension import AnimaExtension

    return AnimaExtension()


def __getattr__(name: str) -> object:
    """Give an unusable ComfyUI an empty `NODE_CLASS_MAPPINGS`, so that it never calls `comfy_entrypoint`."""
    if name == "NODE_CLASS_MAPPINGS":
        from .nodes.host.age import is_unusable

        if is_unusable():
            return {}
    raise AttributeError(name)
