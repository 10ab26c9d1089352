#!/usr/bin/env bash
# Installs the Debian packages that the `systems` tests need. No service is started, now or at the next boot:
# the tests run their own daemons, in network namespaces.
set -euo pipefail

missing=()
for package in iproute2 util-linux iperf3 munge slurmctld slurmd slurm-client openmpi-bin mpich \
  podman runc catatonit; do
  [[ $(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
done
((${#missing[@]})) || exit 0

if ((EUID)); then
  echo "The systems tests need root, to install ${missing[*]} and to make network namespaces." >&2
  exit 1
fi

policy=/usr/sbin/policy-rc.d
if [[ ! -e $policy ]]; then
  trap 'rm -f "$policy"' EXIT
  printf '#!/bin/sh\nexit 101\n' >"$policy"
  chmod +x "$policy"
fi
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null

for package in "${missing[@]}"; do
  if compgen -G "/etc/rc2.d/S??$package" >/dev/null; then
    update-rc.d "$package" disable
  fi
done
if [[ " ${missing[*]} " == *" podman "* ]] && command -v systemctl >/dev/null; then
  systemctl disable --quiet podman{,-restart,-auto-update}.service podman.socket podman-auto-update.timer || true
fi
