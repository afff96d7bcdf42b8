"""Writes to a kernel repository on the Hub."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from .variant import METADATA


@dataclass(frozen=True)
class Upload:
    """One commit. It replaces `folders` whole, and leaves the rest of the branch alone."""

    branch: str
    files: Mapping[str, bytes]
    folders: tuple[str, ...] = ()


class Repository:
    def __init__(self, repo_id: str) -> None:
        """Opens the repository, creating it if need be."""
        self._id = repo_id
        self._api = HfApi()
        self._api.create_repo(repo_id, repo_type="kernel", exist_ok=True)

    def commit(self, upload: Upload, message: str) -> None:
        replaced = upload.folders
        if not self._has_branch(upload.branch):
            self._api.create_branch(self._id, repo_type="kernel", branch=upload.branch)
            replaced += ("build/",)  # A new branch starts with whatever main holds.
        stale = [
            path
            for path in self._files(upload.branch)
            if path.startswith(replaced) and path not in upload.files
        ]
        self._api.create_commit(
            self._id,
            repo_type="kernel",
            revision=upload.branch,
            commit_message=message,
            operations=[
                *(CommitOperationDelete(path) for path in stale),
                *(CommitOperationAdd(path, content) for path, content in upload.files.items()),
            ],
        )

    def variant_ids(self, branch: str) -> dict[str, str]:
        """The id of each variant on `branch`, by name. It is empty if the variant has none."""
        paths = self._files(branch) if self._has_branch(branch) else []
        ids = {path.split("/")[1]: "" for path in paths if re.match("build/.+/", path)}
        for path in paths:
            if Path(path).match(f"build/*/{METADATA}"):
                copy = self._api.hf_hub_download(
                    self._id, path, repo_type="kernel", revision=branch
                )
                ids[Path(path).parent.name] = json.loads(Path(copy).read_text()).get("id", "")
        return ids

    def _has_branch(self, name: str) -> bool:
        refs = self._api.list_repo_refs(self._id, repo_type="kernel")
        return name in {"main", *(branch.name for branch in refs.branches)}

    def _files(self, branch: str) -> list[str]:
        return self._api.list_repo_files(self._id, repo_type="kernel", revision=branch)
