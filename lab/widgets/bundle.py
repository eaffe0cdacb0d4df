"""The browser's code as one module, and a scene as a page that needs nothing else."""

import base64
import html
import json
import math
import re
from functools import cache
from pathlib import Path
from string import Template

from lab.scenes import appearance
from lab.scenes.blocks import REDUCED_BLOCK
from lab.scenes.schema import Scene
from lab.scenes.schema.runs import TimelineCall
from simulators import units

STATIC = Path(__file__).parent / "static"
_IMPORT = re.compile(r'^import \{[^}]*\} from "\./(\w+\.js)";\n', re.MULTILINE)


@cache
def script() -> str:
    """Join the JavaScript modules into one, each after those that it imports.

    A widget's module cannot import other files. The joined modules share one scope, so their
    top-level names must differ.
    """
    modules: dict[str, str] = {}

    def add(name: str) -> None:
        """Add a module, after the modules that it imports."""
        source = _tables() if name == "tables.js" else (STATIC / name).read_text("utf-8")
        for needed in _IMPORT.findall(source):
            add(needed)
        modules.setdefault(name, _IMPORT.sub("", source))

    add("main.js")
    return "\n".join(modules.values())


@cache
def stylesheet() -> str:
    """Return the CSS of all views."""
    return _colour_rules() + (STATIC / "style.css").read_text("utf-8")


def _tables() -> str:
    """Return the source of "tables.js", a module that has no file."""
    stretches = appearance.STRETCHES.items()
    tables = {
        "PALETTE": [colour.css for colour in appearance.PALETTE],
        # Matplotlib measures dashes in line widths, and SVG in pixels.
        "DASHES": [
            " ".join(str(math.ceil(1.5 * length)) for length in dashes) or None
            for dashes in appearance.DASHES
        ],
        "HEAT": [list(bytes.fromhex(colour[1:])) for colour in appearance.HEAT],
        "TIME_UNITS": list(units.TIME_UNITS.items()),
        "SIZE_UNITS": list(units.SIZE_UNITS.items()),
        "LANES": {kind: style.browser_lane for kind, style in stretches},
        "LEGENDS": appearance.LEGENDS,
        "COMPUTE": appearance.COMPUTE,
        "MERGEABLE": appearance.MERGEABLE,
        "STOPPED": appearance.STOPPED,
        "NEVER_MERGED": appearance.NEVER_MERGED,
        "CALL_FIELDS": TimelineCall._fields,
        "SHARING_BUTTONS": appearance.SHARING_BUTTONS,
        "SQUARE_SIZES": appearance.SQUARE_SIZES,
        "REDUCED_BLOCK": REDUCED_BLOCK.css,
        "MOST_ARROWS": appearance.MOST_ARROWS,
        "NO_METRICS": appearance.NO_METRICS,
    }
    return "".join(
        f"export const {name} = {json.dumps(table)};\n" for name, table in tables.items()
    )


def _colour_rules() -> str:
    """Return the CSS that gives the browser's marks the colours of `appearance`."""
    variables = {"accent": appearance.BLUE, "alarm": appearance.ALARM, "cure": appearance.GREEN}
    fills = {kind.replace(" ", "-"): style.colour for kind, style in appearance.STRETCHES.items()}
    fills |= appearance.PUSHES | {"request": appearance.REFUSED_REQUEST}
    rules = [f".cl-root {{ --{name}: {colour.css}; }}" for name, colour in variables.items()]
    rules += [f".cl-{name} {{ fill: {colour.css}; }}" for name, colour in fills.items()]
    rules += [
        f'.cl-card[data-state="{state}"] {{ --state: {colour.css}; border-style: {line}; }}'
        for state, (colour, line) in appearance.COPY_STATES.items()
    ]
    return "\n".join([*rules, ""])


def to_json(scene: Scene) -> str:
    """Encode a scene as compact JSON, which must hold no NaN or infinity."""
    return json.dumps(scene, allow_nan=False, separators=(",", ":"))


def page(scene: Scene, picture: bytes, description: str) -> str:
    """Return an offline page, which shows the PNG `picture` until its script replaces that."""
    return Template((STATIC / "page.html").read_text("utf-8")).substitute(
        title=html.escape(scene["title"]),
        style=stylesheet(),
        script=script(),
        scene=to_json(scene).replace("<", "\\u003c"),  # so no text ends the script
        picture=base64.b64encode(picture).decode(),
        description=html.escape(description),
    )
