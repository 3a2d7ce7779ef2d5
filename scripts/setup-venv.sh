#!/bin/sh
# Usage: setup-venv.sh PYTHON FOLDER EXTRA, from the checkout. Installs qiattn there, editable, with
# that extra. What is there already stays.
set -eu
python=$1
venv=$2
extra=$3

fail() {
    echo "$1" >&2
    exit 1
}

if [ ! -x "$venv/bin/pip" ]; then
    # The base install runs on 3.10, but transformers does not.
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
        fail "Install Python 3.11 or later, or name one: make PYTHON=/path/to/python3"
    "$python" -c 'import ensurepip, venv' 2>/dev/null ||
        fail "Install the venv module for $python"
    "$python" -m venv "$venv"
fi
echo "Installing qiattn[$extra] into $venv"
quiet=$([ -t 1 ] || echo --quiet) # it takes minutes, so a terminal gets pip's progress
"$venv/bin/pip" install $quiet --constraint constraints.txt --editable ".[$extra]"
