#!/usr/bin/env bash
# Check the examples' goldens and run the tests on every supported torch, each in its own venv.
# That includes the tests marked `sweep`, which show whether a torch still needs each patch.
# Usage: [TESTS=tests/opaque] tools/versions.sh [version...]
set -uo pipefail
cd "$(dirname "$0")/.."

versions=("$@")
[ $# -gt 0 ] || versions=(2.13.0 2.14.1 2.15.0 2.16.0)
failed=()
for version in "${versions[@]}"; do
  echo "== torch $version"
  make check test TORCH="$version" MARKS="not stacks" || failed+=("$version")
done
[ ${#failed[@]} -eq 0 ] || { echo "failed on torch ${failed[*]}"; exit 1; }
