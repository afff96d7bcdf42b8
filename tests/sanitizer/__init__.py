"""The calls that scripts/sanitize.sh runs under compute-sanitizer."""
