#!/bin/sh
# Usage: setup-board-env.sh FOLDER, from the checkout. Makes an environment like a PYNQ 3.1 image's
# there (Python 3.10, numpy 1.21, no torch), in which the tests run the driver on the real pynq.
set -eu
prefix=$1

scripts/setup-python.sh 3.10 "$prefix"
echo "Installing qiattn and pynq into $prefix"
# pynq needs pkg_resources, and a pycparser that still has its PLY parser. The same Amaranth as
# .venv's lets the two environments share one compiled simulator.
"$prefix/bin/pip" install --quiet --constraint constraints.txt --editable '.[rtl]' \
    'setuptools<=80' 'pycparser<3' numpy==1.21.6 pynq==3.1.2 pytest pytest-timeout hypothesis
