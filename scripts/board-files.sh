#!/bin/sh
# Usage: board-files.sh PIP FOLDER [PLATFORM], from the checkout. Gathers the wheels that a PYNQ image
# lacks, so that qiattn installs on a board with no internet.
set -eu
pip=$1
folder=$2
platform=${3:-manylinux_2_31_armv7l}

mkdir -p "$folder"
rm -f "$folder"/*.whl
"$pip" wheel --quiet --no-deps --wheel-dir "$folder" .
# The image has numpy, tqdm and cffi. Its attrs is too old, and so is its cffi for cryptography 46.
"$pip" download --quiet --no-deps --dest "$folder" --only-binary :all: \
    --platform "$platform" --python-version 3.10 attrs click 'cryptography<46'
