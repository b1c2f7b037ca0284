#!/usr/bin/env bash
# Runs Python for aarch64 under qemu-user, with these arguments. It needs Debian 12 and its package
# qemu-user-static. The first call unpacks that Python and the wheels into .venv-arm.
set -euo pipefail
cd "$(dirname "$0")/../.."
root=$PWD/.venv-arm

if [ ! "$root/.installed" -nt pyproject.toml ]; then
    rm -rf "$root"
    mkdir -p "$root"/apt/{lists,archives}/partial
    touch "$root/apt/status"
    # With a state of its own, apt leaves the machine's packages alone.
    apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1)
    apt+=(-o Dir::State="$root/apt" -o Dir::State::status="$root/apt/status" -o Dir::Cache="$root/apt")
    apt+=(-o APT::Sandbox::User="$(id -un)")
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends python3.11 libstdc++6
    for package in "$root"/apt/archives/*.deb; do dpkg --extract "$package" "$root"; done
    "${PYTHON:-python3}" -m pip install --quiet --target "$root/site" --python-version 3.11 \
        --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 --only-binary :all: \
        --no-compile . hypothesis pytest
    rm -r "$root/site/baselines_fit"  # The tests run on the source itself.
    touch "$root/.installed"
fi

# Under qemu, LLVM would read the name of the real CPU.
export NUMBA_CPU_NAME=neoverse-n1 NUMBA_CACHE_DIR=$root/cache PYTHONPATH=$PWD:$root/site
exec qemu-aarch64-static -L "$root" -cpu neoverse-n1 "$root/usr/bin/python3.11" "$@"
