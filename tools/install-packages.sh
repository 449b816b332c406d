#!/bin/sh
# Usage: install-packages.sh REASON PACKAGE...
# Says why, then installs Debian or Ubuntu packages. On other systems it names them and fails.
set -eu
reason=$1
shift

if ! command -v apt-get >/dev/null; then
    echo "$reason. Install what Debian calls '$*' with your package manager, and try again." >&2
    case $* in *pocl*) echo "Fedora, Arch, openSUSE and Alpine call it 'pocl'." >&2 ;; esac
    exit 1
fi

sudo=
if [ "$(id -u)" != 0 ]; then
    if ! command -v sudo >/dev/null; then
        echo "$reason. As root, run 'apt-get install $*', and try again." >&2
        exit 1
    fi
    sudo=sudo
fi

echo "$reason. Installing with ${sudo:+sudo }apt-get: $*"
$sudo apt-get update -qq || true # one unreachable source need not stop the install
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@" >/dev/null
