#!/usr/bin/env bash
# Fits with two MPI ranks that can reach each other only by TCP, across a virtual cable between two
# network namespaces. It needs root, iproute2 and the mpi extra on the PATH.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d) name=bf$$
trap 'ip netns del "$name-1"; ip netns del "$name-2"; rm -rf "$work"' EXIT

for host in 1 2; do ip netns add "$name-$host"; done
ip link add cable netns "$name-1" type veth peer name cable netns "$name-2"
for host in 1 2; do
    ip -n "$name-$host" address add "10.77.0.$host/24" dev cable
    ip -n "$name-$host" link set cable up
    ip -n "$name-$host" link set lo up
done

# mpiexec calls this in place of ssh: [options] HOST COMMAND...
cat > "$work/enter" <<EOF
#!/bin/sh
while [ "\${1#-}" != "\$1" ]; do shift; done
host=\${1##*.}
shift
exec ip netns exec "$name-\$host" sh -c "\$*"
EOF
chmod +x "$work/enter"

fit=(baselines-fit fit examples/cartpole.npz --baseline mlp)
"${fit[@]}" --out "$work/memory" --workers 2 > /dev/null
ip netns exec "$name-1" env MPIR_CVAR_NOLOCAL=1 MPIR_CVAR_CH4_NETMOD=ofi FI_PROVIDER=tcp FI_TCP_IFACE=cable \
    timeout 120 mpiexec -launcher ssh -launcher-exec "$work/enter" -iface cable \
    -hosts 10.77.0.1,10.77.0.2 -n 2 "${fit[@]}" --out "$work/tcp" --mpi

sent=$(ip netns exec "$name-2" cat /sys/class/net/cable/statistics/tx_bytes)
echo "Rank 1 sent $sent bytes over the cable."
[ "$sent" -gt 1000000 ] || { echo "The gradients took another way." >&2; exit 1; }
python - "$work" <<'EOF'
import sys

import baselines_fit as bf

tcp, memory = (bf.load(f"{sys.argv[1]}/{run}/model.npz") for run in ("tcp", "memory"))
assert tcp.get_param_values().tobytes() == memory.get_param_values().tobytes()
print("The parameters have the same bits as those of two shared-memory workers.")
EOF
