#!/usr/bin/env bash
# Runs Python for Windows under Wine, with these arguments. It needs wine and micromamba. The first
# call puts conda-forge's Python and the wheels into .venv-windows.
set -euo pipefail
cd "$(dirname "$0")/../.."
root=$PWD/.venv-windows
site=$root/python/Lib/site-packages

# NumPy needs Microsoft's C runtime, which comes with that Python. Wine's own lacks some functions.
export WINEPREFIX=$root/wine WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase=n,b;winedbg.exe=d"

if [ ! "$root/.installed" -nt pyproject.toml ]; then
    rm -rf "$root"
    # Later Pythons ask for the platform's name in a way that Wine 8 cannot answer.
    micromamba create --yes --quiet --prefix "$root/python" --platform win-64 -c conda-forge python=3.11
    # pip goes by this machine's markers, so what only Windows needs is named.
    "${PYTHON:-python3}" -m pip install --quiet --target "$site" --python-version 3.11 --upgrade \
        --platform win_amd64 --only-binary :all: --no-compile . hypothesis pytest colorama tzdata
    rm -r "$site/baselines_fit"  # The tests run on the source itself.
    wine winecfg -v win10
    touch "$root/.installed"
fi

export NUMBA_CACHE_DIR=Z:$root/cache PYTHONPATH=Z:$PWD
wine "$root/python/python.exe" "$@" </dev/null 2>&1 | cat  # Wine's console would take the terminal.
