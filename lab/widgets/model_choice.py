"""The planner's controls for a model: a preset, a `Transformer`, or a `config.json`."""

import os
import warnings
from dataclasses import dataclass, field
from tempfile import TemporaryDirectory
from typing import Any

import ipywidgets

from lab.plots.style import shortened
from simulators import fileio
from simulators.errors import InvalidFormat, SimulatorError
from simulators.planning import Transformer
from simulators.planning.presets import PRESETS


@dataclass(frozen=True)
class ConfigFile:
    """A `config.json`: its path, or the name and the bytes of one that was uploaded."""

    name: str
    uploaded: bytes | None = field(default=None, repr=False)

    def read(self) -> Transformer:
        """Return the model that the file describes at this moment."""
        if self.uploaded is None:
            return _from_config(self.name)
        # The reader takes a path, but its messages should have the name that the user knows.
        with TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
            fileio.write(copy := os.path.join(folder, "config.json"), self.uploaded)
            try:
                model = _from_config(copy)
            except SimulatorError as error:
                raise InvalidFormat(str(error).replace(copy, self.name)) from None
        for each in caught:
            warnings.warn(str(each.message).replace(copy, self.name), each.category, stacklevel=2)
        return model


ModelSource = str | Transformer | ConfigFile
"""What the menu of models holds. Text is the name of a preset."""


class ModelChoice:
    """A menu of models, to which a path or an upload adds a `config.json`.

    Attributes:
        menu: The dropdown, whose value is a `ModelSource`.
        path: The box for a path.
        upload: The button for a file on the browser's computer.
    """

    def __init__(self, model: Any) -> None:
        self.menu = ipywidgets.Dropdown(options=[(name, name) for name in PRESETS])
        self.path = ipywidgets.Text(placeholder="or the path of a config.json")
        self.upload = ipywidgets.FileUpload(accept=".json", description="Upload")
        self.upload.tooltip = "Upload a Hugging Face config.json"
        self._choose(_source_of(model))
        self.path.observe(self._typed, "value")
        self.upload.observe(self._uploaded, "value")

    def model(self) -> Transformer:
        """Return the chosen model. A path is read again each time."""
        match self.menu.value:
            case ConfigFile() as file:
                return file.read()
            case Transformer() as model:
                return model
        return Transformer.preset(self.menu.value)

    def _choose(self, source: ModelSource) -> None:
        if not isinstance(source, str):
            origin = "uploaded" if getattr(source, "uploaded", None) is not None else "yours"
            label = f"{shortened(source.name, 60)} ({origin})"
            others = [option for option in self.menu.options if option[0] != label]
            self.menu.options = [*others, (label, source)]
        self.menu.value = source

    def _typed(self, change: Any) -> None:
        if path := change.new.strip():
            self._choose(ConfigFile(path))

    def _uploaded(self, change: Any) -> None:
        for file in change.new:
            self._choose(ConfigFile(file["name"], bytes(file["content"])))
            self.path.value, self.upload.value = "", ()  # so that either can be given again


def _from_config(path: str) -> Transformer:
    try:
        return Transformer.from_config(path)
    except SimulatorError:
        raise
    except (TypeError, ValueError) as error:  # such as a word where true or false belongs
        raise InvalidFormat(f"{path} does not describe a model: {error}") from error


def _source_of(model: Any) -> ModelSource:
    if isinstance(model, Transformer):
        return model
    if not isinstance(model, str | os.PathLike):
        raise TypeError(
            "model must be a preset's name such as 'llama3-8b', a planning.Transformer or the path "
            f"of a config.json, not {model!r:.60}."
        )
    if isinstance(model, str) and not model.endswith(".json") and os.sep not in model:
        try:
            return Transformer.preset(model).name
        except ValueError:
            if not os.path.exists(model):
                raise
    return ConfigFile(os.fspath(model))
