#!/bin/sh
# Usage: setup-tools.sh FOLDER 'TOOL>=VERSION'... Installs the tools there from conda-forge, unless
# PATH or FOLDER has recent enough ones, and links those that PATH lacks from FOLDER/chosen.
set -eu
prefix=$1
shift

fail() {
    echo "$1" >&2
    exit 1
}

# recent PROGRAM MAJOR.MINOR. Verilator and Yosys print "Name MAJOR.MINOR..." for --version.
recent() {
    "$1" --version 2>/dev/null | awk -v least="$2" '
        NR == 1 { split($2, have, "."); split(least, want, ".")
                  ok = have[1] * 10000 + have[2] >= want[1] * 10000 + want[2] }
        END { exit !ok }'
}

chosen=""
missing=""
for requirement; do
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
