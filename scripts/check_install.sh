#!/usr/bin/env bash
# Installs the last commit from a wheel and from a git URL, outside the checkout, and runs the demo with each.
set -euo pipefail
repository=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH
export TERN_CACHE=$scratch/cache

"${PYTHON:-python3}" -m venv venv
git clone --quiet "$repository" clone
venv/bin/pip wheel --quiet --no-deps --wheel-dir wheels ./clone
rm -rf clone

for source in wheels/*.whl "git+file://$repository"; do
    venv/bin/pip install --quiet "$source"
    TIMEFORMAT="tern --help: %R seconds"
    time venv/bin/tern --help >/dev/null
    venv/bin/tern demo
    venv/bin/pip uninstall --quiet --yes tern-retrieval
    rm -rf tern-demo
    echo "Installed from $source, and the demo ran."
done
