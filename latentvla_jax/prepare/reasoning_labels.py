"""User-provided reasoning labels, which replace a sample's reasoning."""

import os
import posixpath
import re
from collections.abc import Mapping
from typing import NamedTuple

from latentvla_jax.data.row_file import RowFile
from latentvla_jax.data.rows import get_image_names, get_row_token, get_text_field, resolve_image_path
from latentvla_jax.data.sample import Sample
from latentvla_jax.utils.errors import InputError, add_error_context
from latentvla_jax.utils.files import resolve_path


class _Label(NamedTuple):
    text: str
    row: int


class ReasoningLabels:
    """A row file with `think_steps`. Each row identifies one sample by `token`, `id` or its last image's path."""

    def __init__(self, path: str | os.PathLike) -> None:
        self._rows = rows = RowFile(path)
        self.digest = rows.fingerprint
        self._labels: dict[str, _Label] = {}
        self._matches: dict[str, str] = {}
        for index in range(len(rows)):
            row = rows[index]
            with add_error_context(rows.get_source_location(index)):
                if not (text := get_text_field(row, "think_steps")):
                    raise InputError("`think_steps` is missing.")
                if token := get_row_token(row).strip():
                    key = _make_token_key(token)
                elif row.get("images") or row.get("messages"):
                    key = f"image {_normalize_path(resolve_image_path(get_image_names(row)[-1], ''))}"
                else:
                    raise InputError("A label needs `token`, `id` or `images` to identify its sample.")
                if self._labels.setdefault(key, _Label(text, index)).text != text:
                    raise InputError(f"An earlier row has a different label for the {key}.")

    def find_label(self, sample: Sample, matches: dict[str, str]) -> str | None:
        """Returns the label of `sample`, matched by token or else by longest path suffix.

        Adds the match to `matches`.
        """
        keys, frame_id = [_make_token_key(sample.token)], sample.token
        if isinstance(image := sample.views.get("front", sample.images[-1]), str | os.PathLike):
            frame_id = os.fspath(resolve_path(image))
            parts = _normalize_path(frame_id).split("/")
            keys += [f"image {'/'.join(parts[start:])}" for start in range(len(parts))]
        key = next((key for key in keys if key in self._labels), None)
        if key is None:
            return None
        self.record_matches({key: frame_id})
        matches[key] = frame_id
        return self._labels[key].text

    def record_matches(self, matches: Mapping[str, str]) -> None:
        """Records `matches` from this or another process. Raises InputError if one label matches two frames."""
        for key, frame_id in matches.items():
            if (first_frame_id := self._matches.setdefault(key, frame_id)) != frame_id:
                raise InputError(
                    f"{self._rows.get_source_location(self._labels[key].row)}: "
                    f"the {key} matches both {' and '.join(sorted((first_frame_id, frame_id)))}. "
                    "Identify the sample by a unique token or a longer path."
                )

    def list_unused(self) -> list[str]:
        return [
            f"{self._rows.get_source_location(label.row)} ({key})"
            for key, label in self._labels.items()
            if key not in self._matches
        ]


def _make_token_key(token: str) -> str:
    """Returns the lookup key of `token`. Spreadsheet exports write the id 7 as 7.0, so that suffix is removed."""
    return "token " + re.sub(r"^(\d+)\.0$", r"\1", token.strip())


def _normalize_path(path: str) -> str:
    return posixpath.normpath(path.replace("\\", "/"))
