"""Publishes this checkout and its prebuilt variants to a kernel repository on the Hub.

Branch vN gets the binaries, the JIT variants, the benchmarks and the card; vN-jit gets the same
without the binaries; main gets the card. A variant that is already on vN stays only if it was built
from this checkout.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id
from release import ROOT
from release.card import render_card
from release.hub import Repository, Upload
from release.provenance import is_from_checkout
from release.variant import METADATA, Variant, jit_variants, manifest, source_hash


def read_variants(folders: Sequence[Path]) -> list[Variant]:
    """The variants in `folders`, which must be whole and built from this checkout."""
    variants: dict[str, Variant] = {}
    for folder in (path.parent for parent in folders for path in parent.glob(f"*/{METADATA}")):
        variant = Variant.read(folder)
        if not is_from_checkout(variant.metadata["id"]):
            sys.exit(
                f"{folder} ({variant.metadata['id']}) was built from different sources than this "
                f"checkout ({source_hash()}). Build it again, or delete it."
            )
        if altered := variant.altered_files():
            sys.exit(f"{folder} differs from its digest in {', '.join(altered)}. Build it again.")
        if variants.setdefault(variant.name, variant) != variant:
            sys.exit(f"There are two builds of {variant.name}. Choose one with --variants.")
    return list(variants.values())


def plan_uploads(repo_id: str, built: Sequence[Variant]) -> list[Upload]:
    card = {"README.md": render_card(repo_id)}
    benchmarks = {
        f"benchmarks/{p.name}": p.read_bytes() for p in ROOT.glob("benchmarks/benchmark*.py")
    }

    def files_of(variants: Sequence[Variant]) -> dict[str, bytes]:
        files = {f"build/{v.name}/{path}": v.files[path] for v in variants for path in v.files}
        return {**files, **benchmarks, **card}

    branch, jit = f"v{manifest()['general']['version']}", jit_variants()
    variants = [*built, *jit]
    folders = ("benchmarks/", *(f"build/{variant.name}/" for variant in variants))
    # The way out of a binary that fails is published before any binary.
    return [
        Upload("main", card),
        Upload(f"{branch}-jit", files_of(jit), ("benchmarks/", "build/")),
        Upload(branch, files_of(variants), folders),
    ]


def describe(upload: Upload) -> str:
    entries = sorted({"/".join(path.split("/")[:2]) for path in upload.files})
    megabytes = sum(map(len, upload.files.values())) / 1e6
    return "\n  ".join([f"{upload.branch} ({megabytes:.1f} MB):", *entries])


def publish(repo_id: str, uploads: Sequence[Upload]) -> None:
    if int(huggingface_hub.__version__.split(".")[0]) < 2:
        sys.exit(
            f"huggingface_hub {huggingface_hub.__version__} cannot upload kernels. "
            'Run `pip install ".[publish]"`.'
        )
    repository = Repository(repo_id)
    *others, release = uploads
    # All variants of a version must have the same API, so those from other sources go, in the
    # commit that brings the new ones.
    outdated = {
        f"build/{name}/": name
        for name, identifier in repository.variant_ids(release.branch).items()
        if f"build/{name}/" not in release.folders and not is_from_checkout(identifier)
    }
    for upload in (*others, replace(release, folders=(*release.folders, *outdated))):
        repository.commit(upload, f"Publish sources {source_hash()}")
    for name in outdated.values():
        print(
            f"Removed {name} from {release.branch}: it was built from other sources. "
            "Its users get the JIT build, unless another binary matches."
        )
    print(f"Published {repo_id}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repo_id", help="such as org/normkern")
    parser.add_argument(
        "--variants", type=Path, nargs="+", metavar="DIR", help="default: result/ and build/"
    )
    parser.add_argument("--dry-run", action="store_true", help="check and list; send nothing")
    arguments = parser.parse_args()
    validate_repo_id(arguments.repo_id)
    for folder in arguments.variants or []:
        if not any(folder.glob(f"*/{METADATA}")):
            parser.error(f"no folder in {folder} is a variant")

    built = read_variants(arguments.variants or [ROOT / "result", ROOT / "build"])
    uploads = plan_uploads(arguments.repo_id, built)
    print(*map(describe, uploads), sep="\n")
    if not arguments.dry_run:
        publish(arguments.repo_id, uploads)


if __name__ == "__main__":
    try:
        main()
    except HFValidationError as error:
        sys.exit(str(error))
    except HfHubHTTPError as error:
        sys.exit(
            f"{error}\nPublishing needs a token that may write (HF_TOKEN or `hf auth login`), and "
            "Hugging Face's approval to create kernel repositories: see docs/releasing.md."
        )
