"""Anima Nodes, as ComfyUI loads it."""

WEB_DIRECTORY = "./nodes/web"


def comfy_entrypoint() -> object:
    from .nodes.extension import AnimaExtension

    return AnimaExtension()


def __getattr__(name: str) -> object:
    """Every ComfyUI looks for this name first. One that is too old finds no nodes there, and so looks no further."""
    if name == "NODE_CLASS_MAPPINGS":
        from .nodes.host.age import is_too_old

        if is_too_old():
            return {}
    raise AttributeError(name)
