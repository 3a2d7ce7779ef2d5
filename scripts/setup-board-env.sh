#!/bin/sh
# Usage: setup-board-env.sh FOLDER, from the checkout. Makes an environment like a PYNQ 3.1 image's
# there (Python 3.10, its libraries, no torch), in which the tests run the driver on the real pynq.
set -eu
prefix=$1
pip=$prefix/bin/pip

scripts/setup-python.sh 3.10 "$prefix"
echo "Installing qiattn and pynq into $prefix"
# pynq needs pkg_resources, and a pycparser that still has its PLY parser.
image='setuptools<=80 pycparser<3 cffi==1.15.0 numpy==1.21.6 pynq==3.1.2 tqdm==4.64.0'
# shellcheck disable=SC2086 # one argument for each package
"$pip" install --quiet $image attrs==21.2.0
# As docs/board.md does it, with no index. So this fails if the board's files lack anything.
scripts/board-files.sh "$pip" "$prefix/wheels" "manylinux2014_$(uname -m)"
"$pip" install --quiet --no-index --find-links "$prefix/wheels" qiattn

# The same Amaranth as .venv's lets the two environments share one compiled simulator.
# shellcheck disable=SC2086
"$pip" install --quiet --constraint constraints.txt --editable '.[rtl]' $image \
    pytest pytest-timeout hypothesis
