# shellcheck shell=bash
# Sourced by the scripts beside it. Installs only what is missing, and leaves stdin and stdout to the caller.

shopt -s inherit_errexit
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
if ! command -v cargo >/dev/null; then
    PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin
fi

fail() {
    echo "$0: $*" >&2
    exit 2
}

as_root() {
    if ((EUID == 0)); then
        "$@"
    elif command -v sudo >/dev/null; then
        sudo "$@"
    else
        fail "there is no sudo; run this as root once"
    fi
}

update_package_lists() {
    [[ -v lists_are_fresh ]] || as_root apt-get update -qq </dev/null >&2
    lists_are_fresh=1
}

install_packages() {
    command -v apt-get >/dev/null || fail "there is no apt-get; install what Debian calls $*"
    echo "Installing $*" >&2
    update_package_lists
    (
        # Keeps packages from starting daemons, unless the machine has a policy of its own.
        policy=/usr/sbin/policy-rc.d
        if [[ ! -e $policy ]]; then
            trap 'as_root rm -f "$policy"' EXIT
            printf '#!/bin/sh\nexit 101\n' | as_root tee "$policy" >/dev/null
            as_root chmod +x "$policy"
        fi
        as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@" </dev/null >&2
    )
}

# Installs the Debian packages whose commands are missing. Each argument is COMMAND:PACKAGE, or one name for both. The
# absolute path of a file may stand for the command.
need() {
    local wanted missing=()
    for wanted; do
        command -v "${wanted%:*}" >/dev/null || [[ $wanted == /* && -e ${wanted%:*} ]] || missing+=("${wanted#*:}")
    done
    ((${#missing[@]} == 0)) || install_packages "${missing[@]}"
}

is_new_enough_rust() {
    sed -n 's/^rust-version = "\(.*\)"/\1/p' "$root/Cargo.toml" | cat - <(echo "$1") | sort --version-sort --check=quiet
}

# Debian's own Rust is too old, but rustc-web, which it keeps for building web browsers, may not be.
install_rust() {
    local offered
    if command -v apt-get >/dev/null; then
        update_package_lists
        offered=$(LC_ALL=C apt-cache policy rustc-web | sed -n 's/^ *Candidate: \([0-9.]*\).*/\1/p')
    fi
    if is_new_enough_rust "${offered:-0}"; then
        install_packages ca-certificates rustc-web cargo-web rustfmt-web rust-web-clippy
    else
        need curl /etc/ssl/certs/ca-certificates.crt:ca-certificates
        echo "Installing Rust with rustup" >&2
        curl --proto '=https' --tlsv1.2 -sSf https://sh.rustup.rs | sh -s -- -y --no-modify-path >&2
    fi
}

need_build_tools() {
    need cc:gcc /usr/include/stdio.h:libc6-dev
    command -v cargo >/dev/null || install_rust
    is_new_enough_rust "$(rustc --version | cut -d ' ' -f 2)" ||
        fail "$(rustc --version) is too old for Cargo.toml's rust-version; run: rustup update"
}

# Builds faultload for release, and prints the path of the executable.
build_release() {
    local target quiet=()
    need_build_tools
    target=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}")
    [[ ! -e $target/release/faultload ]] || quiet=(--quiet)
    (cd "$root" && cargo build --release --locked --package faultload --target-dir "$target" "${quiet[@]}") </dev/null >&2
    echo "$target/release/faultload"
}

# Installs QEMU. If qemu-utils came from backports, so must the emulator, or apt would remove qemu-utils.
need_qemu() {
    command -v qemu-system-x86_64 >/dev/null && command -v qemu-system-arm >/dev/null && return
    if [[ $(dpkg-query -W qemu-utils 2>/dev/null) != *bpo* ]]; then
        install_packages qemu-system-x86 qemu-system-arm
        return
    fi
    local release mirror list
    update_package_lists
    release=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
    mirror=$(apt-get indextargets --format "\$(REPO_URI)" "Codename: $release" | sed -n 1p)
    list=$(mktemp --suffix .list)
    echo "deb $mirror $release-backports main" >"$list"
    as_root apt-get update -qq -o "Dir::Etc::SourceList=$list" </dev/null >&2
    install_packages -o "Dir::Etc::SourceList=$list" -t "$release-backports" qemu-system-x86 qemu-system-arm
    rm "$list"
}

# Unpacks a kernel for QEMU into target/guest, without installing it.
need_guest_kernel() {
    local guest=$root/target/guest package
    [[ -d $guest/boot ]] && return
    update_package_lists
    package=$(apt-cache depends linux-image-cloud-amd64 | sed -n 's/^ *Depends: //p')
    [[ $package ]] || return 0
    mkdir -p "$guest"
    (cd "$guest" && apt-get download -qq "$package" >&2 && dpkg-deb -x ./*.deb . && rm ./*.deb)
}

# Puts Kubernetes's servers and client in target/kubernetes. Debian has none of the servers.
need_kubernetes() {
    [[ -x $root/target/kubernetes/bin/kube-apiserver ]] && return
    if command -v micromamba >/dev/null; then
        micromamba create --yes --quiet --prefix "$root/target/kubernetes" --channel conda-forge \
            kubernetes-server=1.34 kubernetes-client=1.34 </dev/null >&2
    else
        echo "Without micromamba there is no Kubernetes to test with" >&2
    fi
}
