"""One reading of the server's paths and of its settings file."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from clinfer.errors import InvalidArgumentError
from clinfer_server.serving.models.config_file import CONFIG
from clinfer_server.serving.models.files import Stamp, files_of, stamp_of
from clinfer_server.serving.models.versions import Choice, Model

_FILE_SETTINGS = ("tokenizer", "labels")


class Catalog:
    def __init__(self, choices: dict[str, Choice], settings: Path | None) -> None:
        self.choices = choices
        self.settings = settings
        self.names = [name for name, choice in choices.items() if choice.models]

    def check_settings(self) -> None:
        """Raises if the file as a whole cannot be read, since no model's settings are known then."""
        if isinstance(self._tables, InvalidArgumentError):
            raise InvalidArgumentError(str(self._tables))

    def table(self, name: str) -> Any:
        """A model's part of the settings file, unchecked. None if it has none."""
        return self._tables.get(name) if isinstance(self._tables, dict) else None

    def stale_settings(self) -> Iterator[str]:
        for name in self._tables if isinstance(self._tables, dict) else ():
            if name not in self.names:
                yield f"{self.settings}: ignoring the settings of {name!r}, since no model has that name"

    def files(self, name: str, model: Model) -> set[Path]:
        """What a load may read, the settings file aside. An ensemble reads its steps' files too."""
        files: set[Path] = set()
        seen, pending = {name}, [(self.choices[name], [model])]
        while pending:
            choice, models = pending.pop()
            files.update(file for each in models for file in files_of(choice, each))
            steps = {step.model_name for step in choice.config.ensemble_scheduling.step} - seen
            pending += (
                (self.choices[each], self.choices[each].models) for each in steps & self.choices.keys()
            )
            seen |= steps
        if self.settings and isinstance(table := self.table(name), dict):
            files.update(self.settings.parent / str(table[key]) for key in _FILE_SETTINGS if key in table)
        return files

    def stamp(self, name: str) -> Stamp:
        """Of the files of all a model's versions, and of the settings file."""
        choice = self.choices.get(name, Choice())
        files = {file for model in choice.models for file in self.files(name, model)}
        if choice.folder:
            files.add(choice.folder / CONFIG)
        if self.settings and choice.models:
            files.add(self.settings)
        return stamp_of(files)

    def inputs(self, name: str, model: Model) -> object:
        """All that a load depends on. If it compares equal, loading again would change nothing."""
        stamp = stamp_of(self.files(name, model))
        return model, self.choices[name].config, stamp, self.table(name), isinstance(self._tables, dict)

    @cached_property
    def _tables(self) -> dict[str, Any] | InvalidArgumentError:
        if self.settings is None:
            return {}
        from clinfer_server.serving.models.network_settings import read_tables  # Pydantic is slow to import.

        try:
            return read_tables(self.settings)
        except InvalidArgumentError as error:
            return error
