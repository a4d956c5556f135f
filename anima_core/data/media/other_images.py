"""Recognising images that are not read, by their content or their suffix, so that none is left out in silence."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path

from PIL import Image

from ...base.messages import say
from .image_files import missing_package, readable_formats

_RAW = ".3fr .arw .cr2 .cr3 .crw .dcr .dng .erf .iiq .kdc .mef .mos .mrw .nef .nrw .orf .pef .raf .raw .rw2 .rwl .sr2"
_RAW_SUFFIXES = {*_RAW.split(), ".srf", ".srw", ".x3f", ".gpr"}
_OTHER_SUFFIXES = {
    *".psd .psb .xcf .kra .ora .clip .sai .sai2 .mdp .pdn .procreate .afphoto .pspimage .ase .aseprite".split(),
    *".svg .svgz .eps .ps .ai .pdf .cdr .wmf .emf .djvu .ico .cur .icns".split(),
    *".exr .hdr .pic .dpx .cin .pfm .pam .fits .dcm .jxr .wdp .hdp .jxs .bpg .flif .wp2 .mng .jng .jps .pns".split(),
    *".dds .ktx .ktx2 .blp .vtf .sgi .rgb .rgba .bw .ras .xbm .xpm .xwd .wbmp .pct .pict .iff .lbm .pcd .palm".split(),
    *".dcx .msp .im .ff".split(),
}
_SIGNATURES = {
    "PSD": rb"8BPS",
    "XCF": rb"gimp xcf",
    "OpenEXR": rb"v/1\x01",
    "Radiance HDR": rb"#\?(RADIANCE|RGBE)",
    "JPEG XR": rb"II\xbc\x01",
    "PDF": rb"%PDF-",
    "SVG": rb"(\xef\xbb\xbf)?\s*(<[?!][^>]*>\s*)*<svg\b",
    "PNG": rb"\x89PNG\r\n",
    "JPEG": rb"\xff\xd8\xff",
    "WEBP": rb"RIFF....WEBP",
    "TIFF": rb"II\*\0|MM\0\*",
    "camera raw": rb"FUJIFILMCCD|IIRO|IIU\0|....ftypcrx",
}
"""Formats that Pillow lacks, and common ones of which it would not recognise a damaged file."""
_NOT_IMAGES = ("BUFR", "GRIB", "HDF5", "MPEG", "FPX", "MIC")
_TENSOR_SUFFIXES = (".npz", ".npy", ".safetensors", ".pt")
_CONVERT = say("Save it as PNG or JPEG")


def _format_of(path: Path) -> tuple[str, str]:
    """Return the image format that a file's content has, and the package that it lacks. Either may be empty."""
    with suppress(OSError), open(path, "rb") as file:
        start = file.read(1024)
        if start.startswith((b"{", b"[")):  # the commonest by far are JSON files
            return "", ""
        if missing := missing_package(start):
            return missing
        if name := next((name for name, pattern in _SIGNATURES.items() if re.match(pattern, start, re.DOTALL)), ""):
            return name, ""
        formats = [name for name, (_, accept) in Image.OPEN.items() if accept and name not in _NOT_IMAGES]
        with suppress(Exception):  # decoders raise many exception types
            return Image.open(file, formats=[*formats, "TGA"]).format or "", ""
    return "", ""


def why_unread(path: Path, has_namesake: bool = False) -> str:
    """Say why a file without an image's suffix is not trained, or nothing if it is no image.

    If a trained image has its name, its suffix alone is not reason enough to report it.
    """
    suffix = path.suffix.lower()
    if suffix in _TENSOR_SUFFIXES or not os.path.isfile(path):
        return ""
    name, package = _format_of(path)
    if not name and (has_namesake or suffix not in _RAW_SUFFIXES | _OTHER_SUFFIXES):
        return ""
    if suffix in _RAW_SUFFIXES:
        return say("a camera's raw file, which is not read. {convert}", convert=_CONVERT)
    if package:
        return say(
            "a {name} image without its suffix. Rename it, and install the Python package {package}",
            name=name,
            package=package,
        )
    if name in (readable := readable_formats()) and suffix != ".pfm":
        return say(
            "a {name} image without its suffix. To train it, rename it to end in {readable}",
            name=name,
            readable=readable[name],
        )
    return say("an image format that is not read ({name}). {convert}", name=name or suffix, convert=_CONVERT)
