"""Anima's prompts are in ComfyUI's syntax."""

from ..prompts import EMPHASIS, Piece, parse_caption, parse_prompt

__all__ = ["EMPHASIS", "Piece", "parse_caption", "parse_prompt"]
