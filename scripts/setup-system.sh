#!/bin/sh
# Usage: setup-system.sh PACKAGE... Installs those of these Debian packages whose contents the
# machine lacks. If it lacks none, neither apt-get nor root is needed.
set -eu

fail() {
    echo "$1" >&2
    exit 1
}

# has PACKAGE. It looks for the contents, so a copy from another source counts, on any system.
has() {
    case $1 in
    g++) command -v "${CXX:-c++}" ;;
    gcc-arm-none-eabi) command -v arm-none-eabi-gcc ;;
    # The compiler prints a path if it finds the library, and the bare name if not.
    libnewlib-arm-none-eabi) [ -f "$(arm-none-eabi-gcc -print-file-name=libc.a)" ] ;;
    # Verilator starts from a Perl script. Debian's base system has Perl, but not this module.
    perl) perl -MPod::Usage -e 1 ;;
    procps) command -v ps ;;
    qemu-user-static) command -v qemu-arm-static ;;
    debian-archive-keyring) [ -f /usr/share/keyrings/debian-archive-keyring.gpg ] ;;
    tcl) command -v tclsh ;;
    *) command -v "$1" ;;
    esac >/dev/null 2>&1
}

lacking() {
    for package; do
        has "$package" || printf ' %s' "$package"
    done
}

missing=$(lacking "$@")
[ -n "$missing" ] || exit 0

command -v apt-get >/dev/null ||
    fail "Install this system's equivalents of these Debian packages:$missing"
by_hand="Run as root: apt-get update && apt-get install$missing"
sudo=""
if [ "$(id -u)" != 0 ]; then
    sudo=$(command -v sudo) || fail "$by_hand"
fi

apt_get() {
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 "$@"
}

echo "Installing$missing with apt-get"
# An update fails if any one source is down, even one that these packages do not come from.
apt_get update || true
# shellcheck disable=SC2086 # one argument for each package
apt_get install --no-install-recommends $missing || fail "$by_hand"

missing=$(lacking "$@")
[ -z "$missing" ] || fail "Check PATH and CXX. These are installed, but cannot be used:$missing"
