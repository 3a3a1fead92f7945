#!/bin/sh
# Upgrades one kubeadm control-plane host over ssh. `lbservice roll` runs it once for each API server:
#
#     lbservice roll --fleet --reason upgrade --exec './kubeadm-upgrade.sh 1.34.2'
#
# You need ssh to each host, and sudo there, both with no password. Put user names and jump hosts in
# ~/.ssh/config. The hosts must get their packages from pkgs.k8s.io, by apt or dnf. That has a repository for
# each minor version, so point the hosts at the new one first.
#
# It is safe to run twice, which happens when a roll is resumed.
set -eu

fail() {
    echo "kubeadm-upgrade.sh: $1" >&2
    exit 2
}

# ssh joins its arguments into a command for the host's shell, so they must be plain words.
version=${1:-}
version=${version#v}
case $version in
*[!0-9.]*) fail "the version must be only digits and dots, such as 1.34.2" ;;
[0-9]*.[0-9]*.[0-9]*) ;;
*) fail "give the new version, such as 1.34.2" ;;
esac
[ -n "${LBSERVICE_INDEX:-}" ] || fail "run it through: lbservice roll --fleet --exec"
case $LBSERVICE_NODE in
"") fail "no Node has the address $LBSERVICE_HOST, so its pods cannot be moved off" ;;
*[!a-z0-9.-]*) fail "$LBSERVICE_NODE is not a Node's name" ;;
esac

# The first host upgrades the cluster's own configuration. The others follow that.
if [ "$LBSERVICE_INDEX" = 1 ]; then step=apply; else step=node; fi

ssh -o BatchMode=yes -o ServerAliveInterval=15 -- "$LBSERVICE_HOST" \
    sudo -n sh -s -- "$version" "$step" "$LBSERVICE_NODE" <<'ON_THE_HOST'
set -eu
version=$1 step=$2 node=$3
export KUBECONFIG=/etc/kubernetes/admin.conf DEBIAN_FRONTEND=noninteractive

install_package() {
    if command -v apt-get >/dev/null; then
        apt-get update
        apt-get install --yes --allow-change-held-packages "$1=$version-*"
        apt-mark hold "$1"
    else
        dnf install --assumeyes --setopt=disable_excludes=kubernetes "$1-$version"
    fi
}

# The API may be away for a moment after the kubelet has restarted.
uncordon() {
    for _ in 1 2 3 4 5 6 7 8 9 10 11; do
        if kubectl uncordon "$node"; then return; fi
        sleep 5
    done
    kubectl uncordon "$node"
}

upgrade() {
    install_package kubeadm
    if [ "$step" = apply ]; then
        kubeadm upgrade apply --yes "v$version"
    else
        kubeadm upgrade node
    fi
    # A kubelet must have no ordinary pods when it moves to a new minor version.
    kubectl drain "$node" --ignore-daemonsets --delete-emptydir-data --timeout=10m
    install_package kubelet
    install_package kubectl
    systemctl daemon-reload
    systemctl restart kubelet
    uncordon
}

# This script arrives on the standard input, which no program must read from.
upgrade </dev/null
ON_THE_HOST
