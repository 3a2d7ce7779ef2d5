#!/bin/sh
# Usage: setup-python.sh VERSION FOLDER [PYTHON]. Makes a Python environment there, unless there is
# one. It is made from PYTHON, or else from pythonVERSION on PATH, or else from conda-forge.
set -eu
version=$1
prefix=$2
named=${3:-}

fail() {
    echo "$1" >&2
    exit 1
}

# cocotb loads Python as a library, which some systems package apart, as they do the venv module.
is_whole() {
    "$1" -c 'import ensurepip, glob, sys, sysconfig, venv
sys.exit(not glob.glob("{LIBDIR}/libpython{VERSION}*".format(**sysconfig.get_config_vars())))' \
        2>/dev/null
}

[ ! -x "$prefix/bin/pip" ] || exit 0
if [ -n "$named" ]; then
    is_whole "$named" || fail "Install $named with its venv module and libpython"
    exec "$named" -m venv "$prefix"
fi

# This wakes pyenv's shim, and means nothing to any other Python.
export PYENV_VERSION="$version"
if is_whole "python$version"; then
    exec "python$version" -m venv "$prefix"
fi
conda=$(command -v micromamba || command -v mamba || command -v conda) ||
    fail "Install Python $version with its venv module and libpython, or micromamba, mamba or conda"
echo "Installing Python $version from conda-forge into $prefix"
"$conda" create --yes --quiet --prefix "$prefix/base" --override-channels -c conda-forge \
    "python=$version"
# A conda environment has no activate script, so the folder is a venv here too.
"$prefix/base/bin/python" -m venv "$prefix"
