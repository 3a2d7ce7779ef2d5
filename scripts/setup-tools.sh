#!/bin/sh
# Usage: setup-tools.sh FOLDER. Installs Verilator and Yosys there from conda-forge, unless PATH or
# FOLDER has recent enough ones, and links those that PATH lacks from FOLDER/chosen.
set -eu
prefix=$1

fail() {
    echo "$1" >&2
    exit 1
}

# recent PROGRAM MAJOR.MINOR. Both tools print "Name MAJOR.MINOR..." for --version.
recent() {
    "$1" --version 2>/dev/null | awk -v least="$2" '
        NR == 1 { split($2, have, "."); split(least, want, ".")
                  ok = have[1] * 10000 + have[2] >= want[1] * 10000 + want[2] }
        END { exit !ok }'
}

command -v "${CXX:-c++}" >/dev/null ||
    fail "Install a C++ compiler (Debian, Ubuntu: apt install g++; macOS: xcode-select --install)"

chosen=""
missing=""
for requirement in "verilator>=5.036" "yosys>=0.60"; do
    tool=${requirement%>=*}
    least=${requirement#*>=}
    if ! recent "$tool" "$least"; then
        chosen="$chosen $tool"
        recent "$prefix/bin/$tool" "$least" || missing="$missing $requirement"
    fi
done

if [ -n "$missing" ]; then
    conda=$(command -v micromamba || command -v mamba || command -v conda) ||
        fail "Install micromamba, mamba or conda, or put these on PATH:$missing"
    action=create
    [ -d "$prefix/conda-meta" ] && action=install
    echo "Installing$missing from conda-forge into $prefix"
    # shellcheck disable=SC2086 # one argument for each requirement
    "$conda" "$action" --yes --quiet --prefix "$prefix" --override-channels -c conda-forge $missing
fi

for tool in $chosen; do
    mkdir -p "$prefix/chosen"
    [ -L "$prefix/chosen/$tool" ] || ln -s "../bin/$tool" "$prefix/chosen/$tool"
done
