#!/bin/sh
# Usage: setup-venv.sh FOLDER EXTRA [PYTHON], from the checkout. Installs qiattn there, editable, with
# that extra. What is there already stays.
set -eu
venv=$1
extra=$2

# It is not 3.15, because cocotb and h5py have no build for that yet.
read -r version <.python-version
scripts/setup-python.sh "$version" "$venv" "${3:-}"
"$venv/bin/python" -c "import sys; sys.exit(sys.version_info < (${version%.*}, ${version#*.}))" || {
    echo "Remove $venv: its Python is older than $version" >&2
    exit 1
}
echo "Installing qiattn[$extra] into $venv"
quiet=$([ -t 1 ] || echo --quiet) # it takes minutes, so a terminal gets pip's progress
"$venv/bin/pip" install $quiet --constraint constraints.txt --editable ".[$extra]"
