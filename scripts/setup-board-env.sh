#!/bin/sh
# Usage: setup-board-env.sh FOLDER, from the checkout. Makes an environment like a PYNQ 3.1 image's
# there (Python 3.10, numpy 1.21, no torch), in which the tests run the driver on the real pynq.
set -eu
prefix=$1

fail() {
    echo "$1" >&2
    exit 1
}

if [ ! -x "$prefix/bin/pip" ]; then
    # PYENV_VERSION wakes pyenv's shim, and means nothing to any other Python.
    if PYENV_VERSION=3.10 python3.10 -c 'import ensurepip, venv' 2>/dev/null; then
        PYENV_VERSION=3.10 python3.10 -m venv "$prefix"
    else
        conda=$(command -v micromamba || command -v mamba || command -v conda) ||
            fail "Install Python 3.10 with its venv module, or micromamba, mamba or conda"
        "$conda" create --yes --quiet --prefix "$prefix" --override-channels -c conda-forge \
            python=3.10 pip
    fi
fi
echo "Installing qiattn and pynq into $prefix"
# pynq needs pkg_resources, and a pycparser that still has its PLY parser. The same Amaranth as
# .venv's lets the two environments share one compiled simulator.
"$prefix/bin/pip" install --quiet --constraint constraints.txt --editable '.[rtl]' \
    'setuptools<=80' 'pycparser<3' numpy==1.21.6 pynq==3.1.2 pytest pytest-timeout hypothesis
