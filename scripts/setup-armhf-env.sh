#!/bin/sh
# Usage: setup-armhf-env.sh PIP FOLDER, from the checkout. Unpacks Debian's Python for 32-bit Arm
# there, with the board's own wheels. FOLDER/python runs it under QEMU, on the checkout's source.
set -eu
pip=$1
prefix=$2
root=$prefix/root

echo "Unpacking Python for 32-bit Arm into $prefix"
rm -rf "$root" "$prefix/site"
mkdir -p "$prefix"
mmdebstrap --quiet --mode=chrootless --variant=extract --architectures=armhf \
    --include=python3,python3-numpy,python3-cffi,python3-tqdm \
    --include=python3-pytest,python3-pytest-timeout,python3-hypothesis bookworm "$root"
scripts/board-files.sh "$pip" "$prefix/wheels"
"$pip" install --quiet --no-index --find-links "$prefix/wheels" --no-deps --no-compile \
    --only-binary :all: --platform manylinux_2_31_armv7l --python-version 3.10 \
    --target "$prefix/site" attrs click cryptography

# -0 makes this script sys.executable, so that the tests' own subprocesses start.
cat >"$prefix/python" <<'END'
#!/bin/sh
here=$(dirname "$0")
libraries=$here/root/usr/lib/arm-linux-gnueabihf
export PYTHONHOME="$here/root/usr" PYTHONPATH="$here/site:$here/../sw:$here/../hw"
exec qemu-arm-static -cpu cortex-a9 -L "$here/root" -0 "$0" \
    -E "LD_LIBRARY_PATH=$libraries/blas:$libraries/lapack" "$here/root/usr/bin/python3" "$@"
END
chmod +x "$prefix/python"
