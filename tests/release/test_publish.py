"""What scripts/publish.py sends to an imitation of the Hub, and what it refuses to."""

import json
import re
import subprocess

import pytest
from hub_imitation import REPO

pytestmark = pytest.mark.xdist_group("release")

JIT = {"torch-cuda", "torch-cpu"}


def publish(checkout, hub, *arguments, **options):
    return checkout.script("publish.py", REPO, *arguments, hub=hub, **options)


def test_each_branch_gets_its_files(published, built, binary):
    assert published.variants("v1") == {binary.name, *JIT}
    assert published.variants("v1-jit") == JIT
    assert set(published.files("main")) == {"README.md"}
    benchmarks = {f"benchmarks/{path.name}" for path in built.root.glob("benchmarks/benchmark*.py")}
    assert benchmarks
    for branch in ("v1", "v1-jit"):
        files = published.files(branch)
        assert {path for path in files if path.startswith("benchmarks/")} == benchmarks
        card = files["README.md"].decode()
        assert card.startswith("---\nlibrary_name: kernels\n")
        for text in (f'"{REPO}", version=1', '"v1-jit"', "- `rmsnorm`", "- `RMSNorm`"):
            assert text in card


def test_a_dry_run_lists_and_sends_nothing(built, binary, hub):
    assert f"build/{binary.name}" in publish(built, hub, "--dry-run")
    assert not hub.requests


def test_only_variants_from_these_sources_stay_and_ours_are_replaced_whole(built, binary, hub):
    older = b'{"id": "_normkern_cuda_0123abc"}'
    left_over = f"build/{binary.name}/old.abi3.so"
    before = {
        "build/torch-current/metadata.json": (binary / "metadata.json").read_bytes(),
        "build/torch-older/metadata.json": older,
        "build/torch-older/ops/rmsnorm.py": b"",
        "build/torch-unnamed/__init__.py": b"",
        f"build/{binary.name}/metadata.json": older,
        left_over: b"old",
    }
    hub.commit("main", before)
    hub.commit("v1", before)
    output = publish(built, hub)
    assert hub.variants("v1") == {"torch-current", binary.name, *JIT}
    assert hub.variants("v1-jit") == JIT
    assert left_over not in hub.files("v1")
    assert re.findall(r"Removed (\S+) from v1: .* JIT", output) == ["torch-older", "torch-unnamed"]
    assert sum(request.endswith("/commit/v1") for request in hub.requests) == 1


def test_a_variant_from_other_sources_is_refused(checkout, hub):
    with (checkout.root / "common/constants.h").open("a") as header:
        header.write("// A change.\n")
    assert "built from different sources" in publish(checkout, hub, fails=True)
    assert not hub.requests


def test_a_variant_that_differs_from_its_digest_is_refused(checkout, binary, hub):
    (checkout.root / "build" / binary.name / "norms.py").write_text("")
    assert "differs from its digest in norms.py" in publish(checkout, hub, fails=True)
    assert not hub.requests


def test_a_variant_named_after_a_commit_needs_that_commit_unchanged(checkout, binary, hub):
    def git(*arguments):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", *arguments]
        return subprocess.check_output(command, cwd=checkout.root, text=True).strip()

    (checkout.root / ".gitignore").write_text("__pycache__/\nbuild/\nhf/\n")
    git("init")
    git("add", ".")
    git("commit", "--message=Start")
    file = checkout.root / "build" / binary.name / "metadata.json"
    as_from_nix = f"_normkern_cuda_{git('rev-parse', '--short', 'HEAD')}"
    file.write_text(json.dumps({**json.loads(file.read_text()), "id": as_from_nix}))
    assert binary.name in publish(checkout, hub, "--dry-run")

    (checkout.root / "common/constants.h").write_text("")
    assert "built from different sources" in publish(checkout, hub, "--dry-run", fails=True)


def test_a_refusal_by_the_hub_mentions_its_approval(built, hub):
    hub.may_create = False
    assert "approval" in publish(built, hub, fails=True)
